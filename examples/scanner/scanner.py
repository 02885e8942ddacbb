"""Keeps an SBOM of each digest in a cluster: the image's own, or else one that Syft makes."""

import argparse
import logging
import subprocess
import threading
import time
from pathlib import Path

import grpc

from imgmeta.v1 import imgmeta_pb2 as pb
from imgmeta.v1.imgmeta_pb2_grpc import ImageMetadataServiceStub

# Without it, grpcio names the socket's path as :authority, which the daemon's HTTP/2 refuses.
CHANNEL_OPTIONS = [("grpc.default_authority", "localhost")]
MAY_PASS = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
}
CALL_SECONDS = 120
RECONNECT_SECONDS = 1
RETRY_SECONDS = 300


class Scanner:
    """Its queue and its cursor are files, so that a restart loses no digest."""

    def __init__(self, channel: grpc.Channel, endpoint: str, folder: Path) -> None:
        self.api = ImageMetadataServiceStub(channel)
        self.endpoint = endpoint
        self.folder = folder
        self.queue = folder / "queue"
        self.queue.mkdir(parents=True, exist_ok=True)
        self.has_news = threading.Event()

    def follow(self, namespace: str) -> None:
        """Queues each digest of the feed, until the stream breaks."""
        cursor = self.folder / "cursor"
        saved = cursor.read_text() if cursor.exists() else ""
        request = pb.WatchDigestsRequest(namespace=namespace, cursor=saved)
        for event in self.api.WatchDigests(request):
            # The daemon has parsed the digest, so it cannot lead out of the folder.
            if event.digest and not self.sbom_of(event.digest).exists():
                save(self.queue / f"{event.digest}.event", event.SerializeToString())
                self.has_news.set()
            save(cursor, event.cursor.encode())

    def work(self) -> None:
        """A digest that fails stays in the queue, and holds up no other."""
        failed_at: dict[bytes, float] = {}
        while True:
            self.has_news.clear()
            for entry in sorted(self.queue.glob("*.event")):
                queued = entry.read_bytes()
                if queued in failed_at and time.monotonic() - failed_at[queued] < RETRY_SECONDS:
                    continue
                event = pb.WatchDigestsResponse.FromString(queued)
                try:
                    self.scan(event.binding, event.digest)
                    entry.unlink()
                except (OSError, subprocess.CalledProcessError) as error:
                    logging.warning("%r at %s: %s", event.binding.image, event.digest, error)
                    failed_at[queued] = time.monotonic()
            self.has_news.wait(RETRY_SECONDS)

    def scan(self, binding: pb.Binding, digest: str) -> None:
        source, sbom = "the image's own", self.attached_sbom(binding, digest)
        if sbom is None:
            # The daemon reads the layers, with the workload's pull secrets.
            reference = f"registry:{self.endpoint}/{binding.proxy_path}@{digest}"
            syft = ["syft", "--quiet", "--output", "spdx-json", reference]
            source, sbom = "Syft's", subprocess.run(syft, stdout=subprocess.PIPE, check=True).stdout
        save(self.sbom_of(digest), sbom)
        logging.info("%s: saved %s SBOM", digest, source)

    def attached_sbom(self, binding: pb.Binding, digest: str) -> bytes | None:
        """None also if the workload has gone, which only a proxy_path outlives."""
        request = pb.GetAttachmentRequest(
            image=f"{binding.image.partition('@')[0]}@{digest}",
            identity=pb.Identity(workload=binding.workload),
            kind=pb.ATTACHMENT_KIND_SBOM,
        )
        try:
            parts = self.api.GetAttachment(request, timeout=CALL_SECONDS)
            return b"".join(part.data for part in parts)
        except grpc.RpcError:
            return None

    def sbom_of(self, digest: str) -> Path:
        return self.folder / f"{digest}.json"


def save(path: Path, content: bytes) -> None:
    """In one step, so that no reader finds half a file."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save DIGEST.json")
    parser.add_argument("--addr", default="unix:/run/imgmeta/imgmeta.sock")
    parser.add_argument("--http-addr", default="127.0.0.1:8080", help="that of --serve-images")
    parser.add_argument("--namespace", default="", help="default: all")
    flags = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")

    channel = grpc.insecure_channel(flags.addr, CHANNEL_OPTIONS)
    scanner = Scanner(channel, flags.http_addr, flags.folder)
    threading.Thread(target=scanner.work, daemon=True).start()
    while True:
        try:
            scanner.follow(flags.namespace)
        except grpc.RpcError as error:
            if error.code() not in MAY_PASS:
                raise SystemExit(f"error: {error.details()}") from None
            logging.warning("reconnecting: %s", error.details())
        time.sleep(RECONNECT_SECONDS)


if __name__ == "__main__":
    main()
