"""Measures the user's own llama.cpp with and without layoutc: speed, memory, start time and answers."""
