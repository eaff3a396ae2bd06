"""Living with OpenStack: calls out to Keystone, Nova, Neutron and a stock Placement, and importing their state."""
