"""Rules on an axis of items, such as a ragged batch's, without padding them."""

import functools
from typing import Any, Callable

from tfsafeops._forms import transforms
from tfsafeops._forms.form import Form
from tfsafeops._forms.itemised import by_owner
from tfsafeops._ops.record import Meeting


def item_by_item(rule: Callable[..., Form]) -> Callable[..., Form]:
    """Apply a rule that gives factors as if each item were an example, and then group them."""

    @functools.wraps(rule)
    def form(meeting: Meeting, *more: Any) -> Form:
        examples, index = meeting.examples, meeting.node.tensor.value_index
        if meeting.unfolding.layout.items is None or None in meeting.operand.static_shape:
            return rule(meeting, *more)
        each, unfolding, owners = examples.by_items(meeting.unfolding)
        outputs = {index: meeting.outputs[index]._replace(unfolding=unfolding)}
        of_items = rule(meeting._replace(examples=each, outputs=outputs), *more)
        return transforms.map_terms(of_items, lambda term: by_owner(term, owners, examples.count))

    return form
