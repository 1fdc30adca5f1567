"""The head's list of its workers, and how it gets more of them or gives some back."""
