"""The yes-or-no traits of a loss, by the names that records and --expect use."""

# None stands for a trait that is reported, but neither required nor forbidden.
Traits = dict[str, bool | None]

TRAITS = {
    "continuous": "its value does not jump",
    "smooth": "its gradient does not jump at an angle boundary",
    "bounded": "it has no pole",
    "pulls": "it pulls disjoint boxes together",
    "squares": "it gives squares an angle gradient",
    "zero": "a perfect match costs 0",
    "minimum": "nothing costs less than a perfect match",
    "translation": "moving both boxes changes nothing",
    "scale": "scaling both boxes changes nothing",
    "rotation": "rotating both boxes changes nothing",
    "rewriting": "writing a box another way changes nothing",
}
