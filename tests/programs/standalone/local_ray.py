"""`ray start`, less the process that serves Ray's dashboard.

Ray starts that even without a dashboard and with usage statistics off, and it then asks the clouds' metadata addresses
where it runs. Tasks don't need it.
"""

from ray._private.node import Node
from ray.scripts.scripts import main

assert callable(Node.start_api_server)
Node.start_api_server = lambda *args, **kwargs: None
main()
