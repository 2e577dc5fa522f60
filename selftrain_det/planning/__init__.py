"""How `fit` derives its settings. Overrides that the user gives are kept."""
