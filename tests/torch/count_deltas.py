"""Runs another script, and then prints how many bytes the deltas of its node had."""

import runpy
import sys

from beer_flwr.protocol.node.mesh import tree_links


def counted(*arguments, encode=tree_links.encode_delta, **options):
    parcels.append(encode(*arguments, **options))
    return parcels[-1]


parcels = []
tree_links.encode_delta = counted
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print("payloads:", sum(sum(parcel.header.sizes) for parcel in parcels))
print("deltas:", sum(parcel.whole().ByteSize() for parcel in parcels))
