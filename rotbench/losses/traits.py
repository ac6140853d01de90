"""The yes-or-no traits of a loss, by the names that records and --expect use."""

# None stands for a trait that is reported, but neither required nor forbidden.
Traits = dict[str, bool | None]

TRAITS = {
    "continuous": "the value does not jump as a box turns, moves or grows",
    "bounded": "the value has no pole",
    "zero": "the loss is 0 when the prediction equals the target",
    "minimum": "no prediction has a lower loss than the target itself",
    "translation": "moving both boxes leaves the value unchanged",
    "scale": "scaling both boxes leaves the value unchanged",
    "rotation": "rotating both boxes leaves the value unchanged",
    "rewriting": "swapping w and h, with a quarter turn, changes nothing",
    "smooth": "the gradient does not jump at an angle boundary",
    "pulls": "the gradient pulls disjoint boxes together",
    "squares": "squares get an angle gradient",
    "stationary": "the gradient is 0 when the prediction equals the target",
}
OF_THE_GRADIENT = ("smooth", "pulls", "squares", "stationary")
