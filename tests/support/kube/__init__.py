"""A package, so that its bed is closed once its own tests are over."""
