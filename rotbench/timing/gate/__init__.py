"""The regression gate: has a case become wrong, missing or slower than in a saved run of `speed`?"""
