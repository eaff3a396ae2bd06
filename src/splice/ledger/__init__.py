"""Operations on providers and allocations. Each runs inside `Store.write`, and takes the state as `tx`."""
