"""The measurements of `rotbench speed` and `rotbench gate`.

These modules return records and print nothing.
"""
