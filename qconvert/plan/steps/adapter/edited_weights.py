"""From a draft's edits to weights that are merged as they are read, and a config whose vocabulary fits them."""

import math

from qconvert.io.header import Tensor
from qconvert.io.store import Extent
from qconvert.models.names import BLOCK
from qconvert.models.roles import Role
from qconvert.plan.steps.adapter.draft import SAVE_EMBEDDINGS, Draft, Edit
from qconvert.plan.steps.adapter.lora_config import WITH_PEFT
from qconvert.weights.adapter_terms import LowRank, Resize, Shift, Term, TokenRows, Update
from qconvert.weights.weight import Weight, dense

_LOGITS_BIAS = "final_logits_bias"  # BART's buffer, which is never trained and which resizing pads with zeros


class EditedWeights:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.weights = dict[str, Weight]()
        self.overlay = dict[str, Extent]()  # where the tensors lie that the base does not hold under their names
        for name, edit in draft.edits.items():
            if name not in draft.dropped:
                self.weights[name] = self._edited(name, edit)
        self._fit_vocabulary()

    def _edited(self, name: str, edit: Edit) -> Weight:
        weight = self._start(name, edit)
        if weight.update is None:
            return weight
        terms = list(weight.update.terms)
        for term in edit.terms:
            if isinstance(term, TokenRows) and term.tokens and max(term.tokens) >= weight.shape[0]:
                terms.append(Resize(weight.shape))
                weight = self._grown(weight, term)
            self._check(weight, term)
            terms.append(self._brought(term))
        assert weight.update
        return weight._replace(update=weight.update._replace(terms=tuple(terms)))

    def _start(self, name: str, edit: Edit) -> Weight:
        """Returns the weight as it is before any of the edit's terms is applied."""
        source = self.draft.source
        adapter = self.draft.adapter
        old = source.reading.weights.get(edit.tied_to or name)
        update = Update("" if old is None or old.scheme else old.data.tensor.dtype)
        if edit.whole:
            new = dense(edit.whole._replace(name=name))
            integer_dtype = old.data.tensor.dtype if old and not old.format else None
            fits = edit.whole.dtype == integer_dtype if integer_dtype else new.format is not None
            if not fits:
                raise self.draft.misfit(f"its {name} is {edit.whole.dtype}, and the model's is of another kind")
            self.overlay[name] = adapter.extent(edit.whole.name, name)
            return new._replace(update=update) if new.format else new
        if edit.zeros is not None:
            self.overlay[name] = adapter.extent(next(iter(adapter.tensors)), name)._replace(size=0, digest=None)
            return dense(Tensor(name, "F32", edit.zeros))._replace(update=Update("", (Resize((0,)),)))
        assert old
        if edit.tied_to is None:
            return old._replace(update=update)
        if old.scheme:
            problem = f"it unties {name} from {old.name}, which is quantized"
            raise self.draft.misfit(problem, "Run `qconvert dequantize` on the base first")
        extent = source.checkpoint.extent(old.name)
        self.overlay[name] = extent._replace(name=name, stored_as=extent.stored_as or old.name, digest=None)
        return dense(old.data.tensor._replace(name=name))._replace(update=update)

    def _grown(self, weight: Weight, term: TokenRows) -> Weight:
        """With rows for added tokens, which the adapter need not save whole if it trained every one."""
        added = {token for token in term.tokens if token >= weight.shape[0]}
        if weight.scheme or max(added) >= weight.shape[0] + len(added):
            problem = f"it trains the token {max(added):,}, and {weight.name} has {weight.shape[0]:,} rows"
            raise self.draft.misfit(problem, SAVE_EMBEDDINGS)
        return weight._replace(shape=(max(added) + 1, *weight.shape[1:]))

    def _check(self, weight: Weight, term: Term) -> None:
        """A term for experts was checked as its direction was found."""
        if isinstance(term, LowRank) and term.experts == 1 and term.expert is None:
            outputs, inputs = term.b.shape[0], term.a.shape[1:]
            fits = weight.shape == ((*inputs, outputs) if term.turned else (outputs, *inputs))
            fits = fits and (term.magnitude is None or math.prod(term.magnitude.shape) == outputs)
            what = f"its LoRA takes {list(inputs)} to {outputs:,}"
            if fits and term.magnitude and len(weight.shape) == 3:
                raise self.draft.misfit(
                    f"qconvert does not merge DoRA into {weight.name}, a 1-D convolution", WITH_PEFT
                )
        elif isinstance(term, TokenRows):
            fits = weight.shape[1:] == term.values.shape[1:]
            what = f"its trainable tokens are {list(term.values.shape)}"
        elif isinstance(term, Shift):
            fits = weight.shape == term.values.shape
            what = f"its lora_bias is {list(term.values.shape)}"
        else:
            return
        if not fits or not weight.format:
            raise self.draft.misfit(f"{what}, and the model's {weight.name} is {list(weight.shape)}")

    def _brought(self, term: Term) -> Term:
        """The term with names for its tensors that no tensor of the model has."""
        fields = list(term)
        for place, tensor in enumerate(fields):
            if isinstance(tensor, Tensor):
                name = f"{tensor.name} of the adapter"
                if name not in self.overlay:
                    self.overlay[name] = self.draft.adapter.extent(tensor.name, name)
                fields[place] = tensor._replace(name=name)
        return type(term)._make(fields)

    def _fit_vocabulary(self) -> None:
        """A tensor may have a new shape only as a task's head, or with a new number of tokens."""
        draft = self.draft
        sizes = dict[str, tuple[int, int]]()  # each key's old value and its new one
        for name, weight in self.weights.items():
            old = draft.model.shapes.get(draft.edits[name].tied_to or name, weight.shape)
            if old == weight.shape:
                continue
            keys = self._vocabulary_keys(name, old)
            is_head = name in draft.head
            if not (keys or is_head) or not old or not weight.shape or old[1:] != weight.shape[1:]:
                raise draft.misfit(f"its {name} is {list(weight.shape)}, and the model's is {list(old)}")
            sizes |= dict.fromkeys(keys, (old[0], weight.shape[0]))
        if not sizes:
            return
        self._check_other_tables(sizes)
        for key, (old_size, size) in sizes.items():
            draft.set(key, size)
            for section in draft.sections:
                if key.rpartition(".")[2] == "vocab_size" and section.get("vocab_size") == old_size:
                    section["vocab_size"] = size
        old_size, size = next(iter(sizes.values()))
        draft.notes.append(f"The adapter's vocabulary has {size:,} tokens, where the base's has {old_size:,}.")
        if _LOGITS_BIAS in draft.model.shapes.keys() - draft.dropped:
            bias = draft.source.reading.weights[_LOGITS_BIAS]
            update = Update(bias.data.tensor.dtype, (Resize(bias.shape),))
            self.weights[_LOGITS_BIAS] = bias._replace(shape=(1, size), update=update)

    def _check_other_tables(self, sizes: dict[str, tuple[int, int]]) -> None:
        draft = self.draft
        shapes = dict(draft.model.shapes) | {name: weight.shape for name, weight in self.weights.items()}
        for name, old in shapes.items():
            if BLOCK.search(name) or name in draft.dropped or not old:
                continue
            rows = self.weights[name].shape[0] if name in self.weights else old[0]
            for key in sizes.keys() & self._vocabulary_keys(name, draft.model.shapes.get(name, old)):
                if rows != sizes[key][1]:
                    problem = f"it has {sizes[key][1]:,} tokens, but no rows of {name} for that many"
                    raise draft.misfit(problem, f"{SAVE_EMBEDDINGS}, or train with that module in modules_to_save")

    def _vocabulary_keys(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """The keys of the config that count this tensor's rows, if those are tokens."""
        draft = self.draft
        if instances := draft.names.instances(name):
            formulas = [str(rule.loaded.shape[0]) for rule, _ in instances if rule.loaded.shape]
            return [key for key in formulas if "vocab_size" in key and key.replace(".", "_").isidentifier()]
        is_table = name not in draft.model.shapes or draft.model.role(name) in (
            Role.EMBEDDING,
            Role.HEAD,
            Role.TIED_HEAD,
        )
        return ["vocab_size"] if is_table and shape[:1] == (draft.model.count("vocab_size"),) else []
