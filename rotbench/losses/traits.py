"""The traits of a loss: yes-or-no properties, under the names that the catalogue and --expect use."""

# None stands for a trait that is reported, but neither required nor forbidden.
Traits = dict[str, bool | None]

TRAITS = {
    "continuous": "the value does not jump as a box rotates, moves or grows",
    "bounded": "the value does not tend to infinity at any angle",
    "zero": "the loss is 0 when the prediction equals the target",
    "minimum": "no prediction has a lower loss than the target itself",
    "translation": "moving both boxes leaves the value unchanged",
    "scale": "scaling both boxes leaves the value unchanged",
    "rotation": "rotating both boxes leaves the value unchanged",
    "rewriting": "swapping w and h and adding 90° leaves the value unchanged",
    "smooth": "the gradient does not jump where the angle wraps around",
    "pulls": "the gradient pulls disjoint boxes together",
    "squares": "square boxes get an angle gradient",
    "stationary": "the gradient is 0 when the prediction equals the target",
}
# The column headings, for tables that have no room for the sentences above.
TRAIT_HEADINGS = {
    "continuous": "continuous",
    "bounded": "bounded",
    "zero": "zero at\na match",
    "minimum": "minimum at\na match",
    "translation": "shift\ninvariant",
    "scale": "scale\ninvariant",
    "rotation": "rotation\ninvariant",
    "rewriting": "w/h-swap\ninvariant",
    "smooth": "smooth at\nangle wrap",
    "pulls": "gradient\nwhen\ndisjoint",
    "squares": "angle\ngradient\nfor squares",
    "stationary": "zero\ngradient\nat a match",
}
GRADIENT_TRAITS = ("smooth", "pulls", "squares", "stationary")
