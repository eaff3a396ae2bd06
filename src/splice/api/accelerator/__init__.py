"""The Accelerator API, microversions 2.0 to 2.3."""
