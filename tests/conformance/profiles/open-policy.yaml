# Everyone may do everything.
"service_api": "@"
"admin_or_service_api": "@"
"admin_or_project_reader_or_service_api": "@"
