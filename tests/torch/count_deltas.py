"""Runs another script, and then prints how many bytes the deltas of its node had."""

import runpy
import sys

from beer_flwr.protocol import on_mesh


def counted(*arguments, encode=on_mesh.encode_delta, **options):
    parcels.append(encode(*arguments, **options))
    return parcels[-1]


parcels = []
on_mesh.encode_delta = counted
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print("payloads:", sum(sum(parcel.header.sizes) for parcel in parcels))
print("deltas:", sum(parcel.whole().ByteSize() for parcel in parcels))
