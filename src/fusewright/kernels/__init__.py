"""Kernel templates, each written once for every target, and their candidate schedules."""
