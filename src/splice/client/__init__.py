"""A typed client of the native API. Every refusal is a `splice.model.errors.SpliceError`."""

from splice.client.explaining import Explaining
from splice.client.fleet import Fleet
from splice.client.functions import Functions
from splice.client.guests import Guests
from splice.client.history import History
from splice.client.openstack import OpenStack
from splice.client.quotas import Quotas
from splice.client.requests import Requests
from splice.client.tokens import Tokens


class Client(Requests, Guests, Functions, Fleet, Explaining, Quotas, History, Tokens, OpenStack):
    """Without arguments it uses SPLICE_URL and SPLICE_TOKEN, or else the server on this machine."""
