"""Rules on an axis of items, such as a ragged batch's, without padding them."""

import functools
from typing import Any, Callable

from tfsafeops._forms import transforms
from tfsafeops._forms.form import Form
from tfsafeops._forms.itemised import by_owner
from tfsafeops._ops.record import SharedInput


def item_by_item(rule: Callable[..., Form]) -> Callable[..., Form]:
    """Apply a rule that gives factors as if each item were an example, and then group them."""

    @functools.wraps(rule)
    def form(shared_input: SharedInput, *more: Any) -> Form:
        examples, index = shared_input.examples, shared_input.node.tensor.value_index
        if shared_input.unfolding.layout.items is None or None in shared_input.operand.static_shape:
            return rule(shared_input, *more)
        each, unfolding, owners = examples.by_items(shared_input.unfolding)
        outputs = {index: shared_input.outputs[index]._replace(unfolding=unfolding)}
        of_items = rule(shared_input._replace(examples=each, outputs=outputs), *more)
        return transforms.map_terms(of_items, lambda term: by_owner(term, owners, examples.count))

    return form
