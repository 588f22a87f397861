// Which positions of the cache a row sees. A dispatch reads either the attention's own cache or its older one.
// With sinks, the last split of the grid takes just those, with the second set of each row's queries if it has two.

const QUERY_HEADS = {{ query_heads }}u;
const QUERY_SETS = {{ query_sets }}u;

// From `first` up to `end`, which is 0 if there are none.
struct Reach {
    first: u32,
    end: u32,
}

// For the row at `position` of a sequence that is `length` long.
fn reach(position: u32, length: u32, is_sink: bool) -> Reach {
    {% if older_from is not none %}
    return Reach({{ older_from }}u, select(0u, position + 1, position >= {{ older_from }}u));
    {% else %}
    let first = {{ "max(position + 1, " ~ window ~ "u) - " ~ window if window else "0u" }};
    {% if sinks %}
    if is_sink { return Reach(0, min(first, {{ sinks }}u)); }
    {% endif %}
    return Reach(first, {{ "position + 1" if causal else "length" }});
    {% endif %}
}

// The splits take turns at the tiles of a reach. This one begins `offset` tiles in, and moves on by `stride`.
struct Turn {
    is_sink: bool,
    offset: u32,
    stride: u32,
}

fn find_turn(split: u32, splits: u32) -> Turn {
    {% if sinks %}
    if split + 1 == splits { return Turn(true, 0, 1); }
    {% endif %}
    return Turn(false, split, splits{{ " - 1" if sinks else "" }});
}

// The index of one of a row's heads among all queries.
fn query_head(row: u32, head: u32, is_sink: bool) -> u32 {
    return (row * QUERY_SETS + select(0u, QUERY_SETS - 1, is_sink)) * QUERY_HEADS + head;
}
