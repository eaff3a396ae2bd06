"""The pages for people. They run no script, and load nothing from elsewhere."""
