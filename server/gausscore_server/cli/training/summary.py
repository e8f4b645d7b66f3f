"""What `gausscore train` prints at its end."""

from dataclasses import asdict, dataclass

from gausscore import Model, ModelInfo
from gausscore_server.cli.describing import describe_contents
from gausscore_server.cli.output import counted, print_json, print_table, say
from gausscore_server.cli.training.loop import Run
from gausscore_server.cli.training.splits import KS, Result


@dataclass
class Summary:
    kind: str  # "path" for a file, and "model" for a name on a server
    place: str
    snapshot: Model
    model: ModelInfo
    run: Run
    seconds: float
    test: Result | None = None

    def print_json(self) -> None:
        best, names = self.run.best, ("version", "entities", "relations", "known_triples")
        print_json(
            {
                self.kind: self.place,
                **{name: getattr(self.model, name) for name in names},
                "settings": asdict(self.run.info.settings),
                "epochs": len(self.run.history),
                "best_epoch": best and best.epoch,
                "stopped": self.run.stopped,
                "seconds": round(self.seconds, 3),
                "valid": best and best.result.as_dict(),
                "test": self.test and self.test.as_dict(),
                "history": self.run.history,
            }
        )

    def print_text(self) -> None:
        best, model = self.run.best, self.model
        named = {"validation": best and best.result, "test": self.test}
        if results := {name: result for name, result in named.items() if result}:
            print_table(
                ["Filtered", ">Triples", ">MRR", *(f">Hits@{k}" for k in KS)],
                (
                    [name, f"{each.triples:,}", *(f"{share:.4f}" for share in (each.mrr, *each.hits.values()))]
                    for name, each in results.items()
                ),
            )
            say()
        for name, each in results.items():
            if each.unseen:
                count = counted(each.unseen, f"{name} triple")
                say(f"Counted as misses: {count} with an entity or a relation that is unseen in training")
        ending = {"early": ", and stopped early", "interrupted": ", and was interrupted"}.get(self.run.stopped, "")
        kept = f"; kept epoch {best.epoch}" if best else ""
        say(f"Trained for {counted(len(self.run.history), 'epoch')} in {self.seconds:.1f} s{ending}{kept}")
        contents = describe_contents(model.entities, model.relations, model.known_triples)
        verb = "Wrote" if self.kind == "path" else "Published"
        say(f"{verb} {self.place}: {contents}; {model.similarity}, d = {model.dimension}; version {model.version}")
