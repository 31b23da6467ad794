"""The part of a `Correspondence` that a worker needs: its modules and weights under the candidate's names."""

from dataclasses import dataclass, field
from typing import Dict, Iterable, List, Mapping, Optional, Set, TypeVar

T = TypeVar("T")


@dataclass
class Partners:
    """The defaults suit a side with the candidate's own model. All lists hold the candidate's names."""

    names: Dict[str, str] = field(default_factory=dict)  # from this side's name to the candidate's
    # For a fused weight of the candidate's, such as `qkv`: this side's own names for its parts, in order.
    joined: Dict[str, List[str]] = field(default_factory=dict)
    compared: Optional[List[str]] = None  # weights whose gradients can be compared; None for all
    kept: List[str] = field(default_factory=list)  # weights that differ, so each side keeps its own
    derived: List[str] = field(default_factory=list)  # the kept weights that are parameters
    reordered: List[str] = field(default_factory=list)  # kept weights with equal values in another order
    scaled: Dict[str, float] = field(default_factory=dict)  # kept weights: the candidate's factor
    wide: List[str] = field(default_factory=list)  # kept buffers not rounded to the candidate's dtype
    # Weights that share a name but may differ in meaning. Their gradients and new values are not compared.
    uncompared: List[str] = field(default_factory=list)
    varied_alike: Optional[List[str]] = None  # the shared constants to vary; None for all
    varied_alone: List[str] = field(default_factory=list)  # constants that only one side has
    drops_loss: bool = False  # the candidate has none, so this side projects its outputs too

    def name_of(self, own: str) -> str:
        return self.names.get(own, own)

    def grouped(self, tensors: Mapping[str, T]) -> Dict[str, List[T]]:
        """This side's tensors by the candidate's names. A name has several if the candidate fused them."""
        names = {self.name_of(own): own for own in tensors}
        return {name: [tensors[part] for part in self.joined.get(name, [own])] for name, own in names.items()}

    def shared(self, tensors: Mapping[str, T]) -> Dict[str, List[T]]:
        """As `grouped`, of only those that hold the same values on both sides."""
        return {name: parts for name, parts in self.grouped(tensors).items() if name not in self.kept}

    def compared_among(self, names: Iterable[str]) -> Set[str]:
        return set(names) if self.compared is None else set(names).intersection(self.compared)

    @property
    def one_to_one(self) -> Optional[List[str]]:
        """The compared weights that are a single tensor on each side. None if all are."""
        return None if self.compared is None else [name for name in self.compared if name not in self.joined]
