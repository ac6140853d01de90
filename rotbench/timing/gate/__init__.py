"""The regression gate: has a case become wrong or slower than at a git revision, or in a saved baseline?"""
