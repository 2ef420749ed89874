"""Starts ThingsBoard Gateway on the config in the current folder, cut off from all but loopback.

It has no setting that stops its update check or its calls to pip, so they are replaced here.
"""

import os
import sys


def forbid(what, *_args, **_kwargs):
    # An exception would be caught and retried.
    print(f"the benchmark does not let its peer use {what}", file=sys.stderr, flush=True)
    os._exit(1)


def keep_to_loopback(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto"):
        host = args[1][0]
    else:
        return
    if host != "127.0.0.1":
        forbid(host)


def main():
    sys.addaudithook(keep_to_loopback)

    # The MQTT client's own installer, which it may call as it is imported.
    import utils

    utils.install_package = forbid

    from thingsboard_gateway.tb_utility.tb_updater import TBUpdater
    from thingsboard_gateway.tb_utility.tb_utility import TBUtility

    TBUtility.install_package = staticmethod(forbid)
    TBUpdater.check_for_new_version = lambda _self: None

    from thingsboard_gateway.gateway.tb_gateway_service import TBGatewayService

    TBGatewayService(os.path.abspath("tb_gateway.json"))


main()
