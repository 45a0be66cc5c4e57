"""The vector back end: plan, lower to the IR, render as C."""
