# What [oslo_policy] enforce_new_defaults = false means upstream: an admin passes every rule.
"service_api": "role:service or role:admin"
"project_reader_api": "(role:reader and project_id:%(project_id)s) or role:admin"
