"""The losses. Each module holds a formula for one pair of boxes, and the public function that launches it."""
