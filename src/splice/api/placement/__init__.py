"""The Placement API, microversions 1.0 to 1.39. Clients match on parts of its messages, so those are protocol."""
