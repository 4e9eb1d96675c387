"""Pickling for the values that cloudpickle would refuse, change or send at many times their size."""
