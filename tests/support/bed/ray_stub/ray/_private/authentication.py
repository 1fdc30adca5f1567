"""Its presence says that this Ray has tokens."""
