#if defined(__GNUC__) && !defined(__clang__)
/* The statements below are in an order that fits the registers. These passes would reorder them, and spill. */
#pragma GCC optimize("no-schedule-insns", "no-tree-ter", "no-tree-reassoc")
#endif
