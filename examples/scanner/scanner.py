"""Saves the SBOMs of each digest that a cluster's workloads name or run."""

import argparse
import logging
import time
from pathlib import Path

import grpc

from imgmeta.v1 import imgmeta_pb2 as pb
from imgmeta.v1.imgmeta_pb2_grpc import ImageMetadataServiceStub

# Without it, grpcio names the socket's path as :authority, which the daemon's HTTP/2 refuses.
CHANNEL_OPTIONS = [
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 32 << 20),
]
SBOM_TYPES = {
    "application/spdx+json",
    "application/vnd.cyclonedx+json",
    "application/vnd.dev.cosign.artifact.sbom.v1+json",
}
MAY_PASS = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
}
MAX_SBOM_BYTES = 16 << 20
CALL_SECONDS = 30
LONGEST_PAUSE_SECONDS = 60


class Scanner:
    def __init__(self, channel: grpc.Channel, folder: Path) -> None:
        self.api = ImageMetadataServiceStub(channel)
        self.folder = folder
        self.done: set[str] = set()

    def follow(self, namespace: str) -> None:
        """Follows one stream, until it ends or a scan meets a failure that may pass."""
        is_synced, postponed = False, None
        for event in self.api.WatchBindings(pb.WatchBindingsRequest(namespace=namespace)):
            is_synced |= event.event == pb.WatchBindingsResponse.EVENT_SYNCED
            # A digest that gave one workload nothing is tried again with the next that has it.
            digests = {event.binding.digest, *(each.digest for each in event.binding.running)}
            for digest in sorted(digests - self.done - {""}):
                try:
                    self.scan(event.binding, digest)
                except grpc.RpcError as error:
                    logging.warning("%s at %s: %s", event.binding.image, digest, error.details())
                    if error.code() in MAY_PASS:
                        postponed = error
            # A new stream names every digest again. One registry's outage holds up no other's.
            if postponed and is_synced:
                raise postponed

    def scan(self, binding: pb.Binding, digest: str) -> None:
        image = f"{binding.image.partition('@')[0]}@{digest}"
        identity = pb.Identity(workload=binding.workload)
        listing = pb.ListReferrersRequest(image=image, identity=identity)
        referrers = self.api.ListReferrers(listing, timeout=CALL_SECONDS).referrers
        sboms = [each for each in referrers if each.artifact_type in SBOM_TYPES]
        for sbom in sboms:
            request = pb.GetArtifactRequest(
                reference=sbom.reference, identity=identity, max_bytes=MAX_SBOM_BYTES
            )
            for blob in self.api.GetArtifact(request, timeout=CALL_SECONDS).blobs:
                # The daemon has parsed both digests, so neither can lead out of the folder.
                path = self.folder / digest / blob.layer.digest
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(blob.data)
        # An SBOM may be attached later, or lie only in another repository that has this digest.
        if sboms:
            self.done.add(digest)
        logging.info("%s: saved %d SBOMs", image, len(sboms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save IMAGE_DIGEST/SBOM_DIGEST")
    parser.add_argument("--addr", default="unix:/run/imgmeta/imgmeta.sock")
    parser.add_argument("--namespace", default="", help="default: all")
    flags = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")

    scanner = Scanner(grpc.insecure_channel(flags.addr, CHANNEL_OPTIONS), flags.folder)
    pause = 1
    while True:
        began = time.monotonic()
        try:
            scanner.follow(flags.namespace)
        except grpc.RpcError as error:
            if error.code() not in MAY_PASS:
                raise SystemExit(f"error: {error.details()}") from None
            logging.warning("starting again: %s", error.details())
        if time.monotonic() - began > LONGEST_PAUSE_SECONDS:
            pause = 1
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


if __name__ == "__main__":
    main()
