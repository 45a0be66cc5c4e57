#!/usr/bin/env bash
# Runs every architecture, a real mixture of experts and a long context, against stock.    sweep.sh [PYTEST OPTION]...
exec "$(dirname "$0")/test.sh" -m "sweep or not sweep" --dist load \
  tests/bridge/test_{architectures,granite,long_context}.py "$@"
