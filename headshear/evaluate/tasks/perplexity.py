"""Token perplexity, and the KL divergence from a baseline."""

from typing import Literal

from headshear.evaluate.scores import Score
from headshear.evaluate.tails import kl_tail
from headshear.evaluate.task import Measurement, Subject, require_comparable
from headshear.evaluate.tasks.text_task import TextTask
from headshear.execution.logits import Predictions, compared, predict
from headshear.models import dimensions
from headshear.system import log
from headshear.system.devices import dtype_name


class Perplexity(TextTask):
    """exp(mean next-token loss) over consecutive windows, as compression papers report it."""

    task: Literal["perplexity"] = "perplexity"

    def measure(self, subject: Subject, baseline: Measurement | None = None) -> Measurement:
        windows, details = self.read(subject, baseline)
        name = details["text"]
        reference: Predictions | None = None if baseline is None else baseline.memory
        if reference is None:
            log.info("Evaluating on %d x %d tokens of %s.", *windows.shape, name)
        else:
            require_comparable(
                len(reference.head.weight) == dimensions(subject.model).vocabulary, "have other vocabularies"
            )
        predictions = predict(subject.model, windows, subject.compute, phase=f"Scoring {name}")
        losses, divergences, agreed = compared(predictions, reference)
        scores = [Score.mean(f"perplexity ({name})", losses.mean(1), "lower", exponential=True)]
        if divergences is not None and reference is not None:
            tail = kl_tail(divergences, predictions, reference, subject.tokenizer)
            details["top_token_agreement"] = float(agreed.mean())
            scores.append(
                Score.mean(f"KL to the original ({name})", divergences.mean(1), "lower", unedited=0.0, tail=tail)
            )
        details |= {"dtype": dtype_name(predictions.hidden.dtype), "loss": losses.mean().item()}
        return Measurement(scores, details, windows=windows, memory=predictions)
