from eyechart.media.duplicates import find_duplicates


def test_duplicates_map_to_the_first_item_in_input_order() -> None:
    digests = {"a": "1", "b": "2", "c": "2", "d": "1", "e": "1", "f": "3"}
    assert list(find_duplicates(digests, digests.get).items()) == [("c", "b"), ("d", "a"), ("e", "a")]


def test_items_without_a_digest_match_nothing() -> None:
    assert find_duplicates(["a", "b"], lambda _: None) == {}
