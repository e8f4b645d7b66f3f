"""The metrics whose values are read from the engine at each scrape."""

from gausscore_server.engine.scheduling.admission import Admission
from gausscore_server.engine.store.registry import Registry, Resident
from gausscore_server.engine.store.store import Store
from gausscore_server.engine.telemetry import Samples, Telemetry
from gausscore_server.kernels.interface import Backend


def watch_queue(telemetry: Telemetry, admission: Admission) -> None:
    def depths() -> Samples:
        return [(["online"], admission.online_jobs), (["long"], admission.long_jobs)]

    telemetry.gauge("calls_in_progress", "Admitted calls that have not ended.", lambda: admission.calls)
    telemetry.gauges("queue_depth", "Jobs that wait for the device, or run.", ["kind"], depths)
    telemetry.gauge("queue_bytes", "Bytes held by requests and results.", lambda: admission.bytes)


def watch_models(telemetry: Telemetry, registry: Registry) -> None:
    def stored(*storages: str) -> list[Resident]:
        return [each for each in list(registry.residents.values()) if each.storage in storages]

    def versions() -> Samples:
        return [([each.name, each.model.version], 1) for each in stored("disk", "memory")]

    def sizes() -> Samples:
        return [([each.name], each.model.nbytes) for each in stored("disk", "memory")]

    def temporary_size() -> int:
        return sum(each.model.nbytes for each in stored("temporary"))

    def refused() -> int:
        return len(registry.problems)

    telemetry.gauges("model_info", "The version of each lasting model.", ["model", "version"], versions)
    telemetry.gauges("model_bytes", "The memory of each lasting model.", ["model"], sizes)
    telemetry.gauge("temporary_models", "Temporary models.", lambda: len(stored("temporary")))
    telemetry.gauge("temporary_model_bytes", "The memory of all temporary models.", temporary_size)
    telemetry.gauge("model_file_problems", "Files in the models folder that were refused.", refused)


def watch_folder(telemetry: Telemetry, store: Store, registry: Registry) -> None:
    def journals() -> Samples:
        sizes = {name: each.journal_bytes for name, each in store.stored.items()}
        lasting = (each.name for each in list(registry.residents.values()) if each.storage != "temporary")
        return [([name], sizes.get(name, 0)) for name in lasting]

    def kept() -> int:
        return sum(each.bytes for each in list(registry.kept.values()))

    telemetry.gauges("journal_bytes", "The updates of each model that its file does not hold yet.", ["model"], journals)
    telemetry.gauge("kept_bytes", "The disk that the versions kept for rollback take.", kept)


def watch_device(telemetry: Telemetry, backend: Backend) -> None:
    def memory() -> Samples:
        used, free = backend.memory()
        return [([backend.name, "used"], used), ([backend.name, "free"], free)]

    meaning = "The device's memory: used by this process, and free."
    telemetry.gauges("device_memory_bytes", meaning, ["device", "state"], memory)
