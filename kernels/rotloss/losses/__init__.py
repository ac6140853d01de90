"""Each loss's formula (value and hand-derived gradient), beside its public function."""
