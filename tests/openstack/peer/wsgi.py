"""Gives gunicorn a service's application. Some of them parse `sys.argv` when they are imported."""

import importlib
import json
import os
import sys

sys.argv = json.loads(os.environ["STACK_ARGV"])
application = importlib.import_module(os.environ["STACK_MODULE"]).application
