"""Stop strings among tokens that end within a character."""

from shardwise.serve.text import TextStream


class Pieces:
    def __init__(self, *pieces):
        self.pieces = pieces

    def decode(self, tokens, clean_up_tokenization_spaces=True, **_):
        text = b"".join(self.pieces[token] for token in tokens).decode(errors="replace")
        return text.replace(" ,", ",") if clean_up_tokenization_spaces else text


def test_a_stop_string_that_ends_before_half_a_character():
    stream = TextStream.watching(Pieces(b"Q:", b" go", b" \xf0\x9f"), [0], ["go "])
    stream.put(1)
    assert not stream.has_stopped
    stream.put(2)
    assert stream.has_stopped and stream.text == "Q: "


def test_a_stop_string_that_begins_in_the_prompt():
    stream = TextStream.watching(Pieces(b"a", b" ,", b" b"), [0, 1], [" , b"])
    stream.put(2)
    assert stream.has_stopped
