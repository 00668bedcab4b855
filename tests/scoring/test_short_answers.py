"""Short answers: location without the gold, comparison by value, and VQA accuracy. The cases are model-labeled."""

import subprocess
import sys
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyechart.scoring.extraction import Vocabulary
from eyechart.scoring.scorers.short_answer import score_short_answer
from eyechart.scoring.values import is_same_value
from eyechart.types import Answer

deterministic = settings(derandomize=True, max_examples=200, deadline=None, database=None)
REPLY_TEMPLATES = ["{}", "{}.", "The answer is {}.", "So we get \\boxed{{{}}}", "Final answer: **{}**", "It is {}."]


def score_reply(reply, *references, prompt="", names=(), finish_reason="stop"):
    gold, *accepted = references
    answer = Answer(
        id="1",
        kind="short",
        prompt=prompt,
        gold=gold,
        accepted=tuple(accepted),
        reply=reply,
        finish_reason=finish_reason,
    )
    return score_short_answer(answer, Vocabulary(names) if names else None)


@pytest.mark.parametrize(
    "notations",
    [
        (r"\frac{4}{3}", "4/3", r"$\dfrac43$", "1 1/3", "1⅓", r"1\frac{1}{3}", "8/6", "four thirds"),
        ("2.5", "2½", "2.50", "5/2", "two and a half", "two point five", "٢٫٥"),
        ("2500000", "2,500,000", "2.5 million", r"2.5 \times 10^{6}", "2.5e6", "250万", "25,00,000", "2.5×10⁶"),
        ("-40", "−40", "minus forty", "-$40", "$-40"),
        (r"2\sqrt{3}", "2√3", r"\sqrt{12}", "2*sqrt(3)", r"$2 \sqrt 3$", r"\frac{6}{\sqrt{3}}"),
        (r"\frac{\pi}{2}", "π/2", "pi/2", r"0.5\pi", r"\frac{1}{2}\pi"),
        ("32", "2⁵", "2^5", "2^{5}", "2**5", "4 * 8"),
        ("2", r"\sqrt[3]{8}", r"\log_2 4", r"4\sin(30^\circ)", "|-2|"),
        ("x^2 - 1", "(x-1)(x+1)", "x²-1", "x**2 - 1", r"\left(x+1\right)\cdot(x-1)"),
        ("y = -x", "y=-x", "x + y = 0", "$y = -1x$"),
        ("12 cm", "120 mm", "0.12 metres", r"12\,\text{cm}", "12cm", "12厘米"),
        ("24 cm^2", "24 cm²", "24 square centimeters", r"24 \mathrm{~cm}^{2}"),
        ("36 km/h", "10 m/s", "36 kilometers per hour"),
        ("50%", "50 percent", r"50\%", "0.5", "1/2"),
        ("40°", r"40^{\circ}", "40 degrees", "40"),
        ("$5", "5 dollars", "$5.00", r"\$5", "500 cents"),
        ("3:05 pm", "03:05 PM", "3:05 p.m."),
        ("(3, -4)", "(3,-4)", r"\left(3, -4\right)"),
        ("A, C", "C and A", "C,A"),
        ("colt's foot", "Coltsfoot"),
        ("crème brûlée", "Creme Brulee", unicodedata.normalize("NFD", "crème brûlée")),
    ],
    ids=lambda notations: notations[0],
)
def test_notations_of_one_value_are_correct_in_any_reply(notations):
    for notation in notations[1:]:
        assert is_same_value(notations[0], notation), notation
        for template in REPLY_TEMPLATES:
            assert score_reply(template.format(notation), notations[0]).value == 1, template.format(notation)


@pytest.mark.parametrize(
    "values",
    [
        (
            "3",
            r"\sqrt{3}",
            "-3",
            "3x",
            "3rd",
            "3 million",
            "3^2",
            "3π",
            "3 x^2",
            "3 quarters",
            "more than 3",
            "3-4",
            "3 or 4",
            "±3",
            "3 + x",
        ),
        ("25", "2⁵", "2.5", "2/5", "2:5", "2 5", "025"),
        ("y = x", "y = -x", "y = x^2", "y = |x|", "y > x", "z = x"),
        ("$5", "€5", "£5", "-$5", "5 cm", "5 mm", "5 cm²", "5%", "5 mW", "5 MW", "5 °C", "5 °F"),
        ("1/3", "0.33", "0.3333333333333333", "1/3 + 1/10^{30}"),
        ("10^{100} + 1", "10^{100} + 2"),
        ("2018-2019", "2019-2020", "-1"),
        ("1920x1080", "1080x1920"),
        ("(0, 1)", "[0, 1]", "[0, 1)", "(1, 0)", "(0, -1)"),
        ("3:05 am", "3:05 pm", "3:50 am"),
        ("A+", "A-", "A"),
        ("x > 3", "x < 3", "x ≥ 3", "x > -3"),
        ("दान", "दिन", "दीन", "दन"),
        ("má", "mà", "mạ", "ma"),
        ("мой", "мои"),
        ("pêche", "pèche", "péché"),
        ("salt", "salt and pepper"),
        ("bank", "Bank of America"),
        ("dog", "hot dog"),
    ],
    ids=lambda values: values[0],
)
def test_distinct_values_are_wrong_in_any_reply(values):
    for gold in values:
        for reply in (template.format(value) for value in values if value != gold for template in REPLY_TEMPLATES):
            assert score_reply(reply, gold).value == 0, (reply, gold)


@pytest.mark.parametrize(
    ("prompt", "reply", "prediction", "rule"),
    [
        ("What is the sum?", "Answer: 30 + 15 = 45", "45", "declared"),
        ("What is x?", r"First \boxed{5}, but that fails: \boxed{\frac{4}{3}}", r"\frac{4}{3}", "boxed"),
        ("What is x?", "<think>7?</think>答案：１２", "１２", "declared"),
        (
            "What is the gap?",
            "One bar is 9 and one is 4. So the gap is 9 - 4 = **5**. Anything else?",
            "5",
            "conclusion",
        ),
        ("How many cups are left?", "There were 5 cups.\n5 - 2 = 3\nThere are 3 cups left.", "3", "restatement"),
        ("How many cups?", "2 shelves hold 4 each.\n2 × 4 = 8", "8", "calculation"),
        ("How many cups are there?", "There are 3 plates and two cups.", "two", "number"),
        ("Who signed the letter?", "The letter was signed by Ada B. Lovelace.", "Ada B. Lovelace", "phrase"),
        ("Which town has the most parks?", "Leeds has the most parks, with 12.", "Leeds", "phrase"),
        ("What does the sign say?", "The sign says stop ahead", "stop ahead", "phrase"),
        ("Which species is this?", "A BREWER’S blackbird, I think.", "BREWER’S blackbird", "known-name"),
        ("Which species is this?", " Rusty Blackbird.\n", "Rusty Blackbird", "verbatim"),
        ("How many firms merged?", "I cannot tell from the page. It mentions two companies.", None, None),
        ("How many firms merged?", "The page does not provide this, though it names two companies.", None, None),
        ("Quel panneau ?", "Ce n'est pas un stop.", None, None),
        ("How many cups?", "Either 2 or 3.", None, None),
        ("What is x?", r"\boxed{2} or \boxed{3}", None, None),
    ],
)
def test_prediction_is_as_written_and_independent_of_gold(prompt, reply, prediction, rule):
    names = ["brewer blackbird", "rusty blackbird", "stop", "ahead", "2"]
    for gold in [*names, "30", "45", "5", "Leeds", None]:
        score = score_reply(reply, gold, prompt=prompt, names=names)
        assert (score.prediction, score.rule, score.is_unreadable) == (prediction, rule, prediction is None)
        assert (score.span and reply[slice(*score.span)]) == prediction
    assert score_reply(reply, prediction or "2", prompt=prompt, names=names).value == (prediction is not None)


@pytest.mark.parametrize("prompt", ["", "What does the sign say?", "What is this?"])
@pytest.mark.parametrize("gold", ["stop", "ahead"])
def test_part_of_transcript_is_wrong(prompt, gold):
    for names in ([], [gold], [gold, "yield"]):
        assert score_reply("The sign says stop ahead", gold, prompt=prompt, names=names).value == 0


def test_gold_of_another_open_question_is_not_found_inside_answer():
    names = ["Star Wars", "Dune", "Emma"]
    assert score_reply("Star Wars Rebels", "Star Wars", prompt="What is the title?", names=names).value == 0


def test_prompt_supplies_unit_of_bare_gold():
    prompt = "How long is the rod, in centimetres?"
    assert [score_reply(reply, "24", prompt=prompt).value for reply in ("24 cm", "240 mm", "24 mm")] == [1, 1, 0]
    assert score_reply("3 million", "3", prompt="What were the sales, in millions?").value == 1


def test_percent_sign_counts_where_prompt_asks_for_probability():
    assert [score_reply(reply, "0.5", prompt="What is the probability?").value for reply in ("50%", "0.5%")] == [1, 0]


@pytest.mark.parametrize(
    ("prompt", "reply", "correct_gold", "wrong_gold"),
    [
        ("How many dogs?", "There is one cat but no dogs.", "0", "1"),
        ("How many dogs?", "Let me count.\n1. A poodle\n2. A pug\n\nTotal: 2", "2", "1"),
        ("What is the value?", "45\n\nThe first bar is 30, so the second is 15.", "45", "15"),
        ("Solve for x.", "Answer: x = 2 or x = -2", "x = -2, x = 2", "-2"),
        ("What is the weight?", "5 stones", "5", "5 kg"),
        ("What colour is the car?", "The car is silver with black wheels.", "silver", "black"),
        ("What animal is this?", "The animal is a dog chasing a cat.", "dog", "cat"),
        ("Which country is highest?", "Peru has 20 and Chad has 30. Chad is the highest.", "Chad", "Peru"),
        ("Where is the cat?", "The cat is under the sofa.", "under the sofa", "on the sofa"),
        ("¿Qué animal es?", "La respuesta es gato.", "gato", "respuesta"),
        ("Quel animal ?", "C'est un chat.", "chat", "un"),
    ],
)
def test_only_final_answer_is_correct(prompt, reply, correct_gold, wrong_gold):
    assert score_reply(reply, correct_gold, prompt=prompt).value == 1
    assert score_reply(reply, wrong_gold, prompt=prompt).value == 0


def test_exact_value_counts_beside_its_rounded_decimal():
    assert [score_reply(r"Answer: $\frac{1}{3} \approx 0.33$", gold).value for gold in ("1/3", "0.33", "3")] == [
        1,
        1,
        0,
    ]


def test_truncated_calculation_is_unreadable():
    score = score_reply("The first bar is 30. Adding the second gives 4", "30", finish_reason="length")
    assert (score.value, score.is_unreadable) == (0, True)


@pytest.mark.parametrize(("match_count", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_human_answers_give_vqa_accuracy(match_count, expected):
    references = ["blue"] * match_count + ["red"] * (10 - match_count)
    for reply in ("Blue", "The car is blue."):
        assert score_reply(reply, *references, prompt="What colour is the car?").value == expected


def test_vqa_accuracy_keeps_sign():
    assert [score_reply(reply, *["-5"] * 10).value for reply in ("-5", "5")] == [1, 0]


@pytest.mark.parametrize("references", [("sofa", "couch"), ("sofa", "couch", "couch"), (*"bcdefghij", "sofa")])
def test_any_alternative_gives_full_credit(references):
    assert score_reply("Sofa", *references).value == 1


@st.composite
def draw_mutated_numbers(draw):
    """Return a gold, and the gold with one sign, digit or exponent changed."""
    form = draw(
        st.sampled_from(
            [
                "{sign}{number}",
                "{sign}{number}.{exponent}",
                "{sign}${number}",
                "{sign}{number}%",
                "{sign}{number} cm^{exponent}",
                "{sign}{number}/{exponent}",
                "{sign}\\frac{{{number}}}{{{exponent}}}",
                "{sign}{number}\\sqrt{{{exponent}}}",
                "{sign}{number}^{{{exponent}}}",
                "{sign}{number}{superscript}",
                "{sign}{number} \\times 10^{{-{exponent}}}",
                "y = {sign}{number}x^{exponent} + 1",
                "({exponent}, {sign}{number})",
            ]
        )
    )
    fields = {"sign": draw(st.sampled_from(["", "-"])), "number": str(draw(st.integers(2, 10**20)))}
    fields["exponent"] = draw(st.sampled_from("2345"))
    name = draw(st.sampled_from([name for name in fields if name != "exponent" or form.count("{") > 2]))
    if name == "sign":
        value = "" if fields["sign"] else "-"
    else:
        index = draw(st.integers(0, len(fields[name]) - 1))
        digit = draw(st.sampled_from([digit for digit in "23456789" if digit != fields[name][index]]))
        value = fields[name][:index] + digit + fields[name][index + 1 :]
    variants = (fields, fields | {name: value})
    return [form.format(**variant, superscript="⁰¹²³⁴⁵⁶⁷⁸⁹"[int(variant["exponent"])]) for variant in variants]


@st.composite
def draw_mutated_words(draw):
    """Return a word, and the word with one combining mark changed."""
    letters, marks = draw(
        st.sampled_from(
            [("कदनमल", "ािीुू"), ("কফলম", "ািুূ"), ("กสมน", "ิื่้"), ("ハヒフ", "\u3099\u309a"), ("aeo", "\u0301\u0300\u0323")]
        )
    )
    syllables = draw(st.lists(st.tuples(st.sampled_from(letters), st.sampled_from(marks)), min_size=2, max_size=4))
    index = draw(st.integers(0, len(syllables) - 1))
    letter, mark = syllables[index]
    mutated = [
        *syllables[:index],
        (letter, draw(st.sampled_from(["", *marks.replace(mark, "")]))),
        *syllables[index + 1 :],
    ]
    return [unicodedata.normalize("NFC", "".join(map("".join, word))) for word in (syllables, mutated)]


@settings(deterministic, max_examples=300)
@given(draw_mutated_numbers() | draw_mutated_words(), st.sampled_from(REPLY_TEMPLATES), st.booleans())
def test_changed_sign_digit_exponent_or_mark_is_never_correct(pair, template, has_vocabulary):
    gold, mutated = pair
    names = [gold, "otter"] if has_vocabulary else []
    assert score_reply(template.format(gold), gold, names=names).value == 1
    assert score_reply(template.format(mutated), gold, names=names).value == 0


@deterministic
@given(st.lists(st.sampled_from([*"0129x.,-+/^_=(){}[]|!$%°√π²½一万 \n", "\\frac", "\\boxed{", "sin", "cm", "half"])))
def test_arbitrary_notation_gives_score_with_valid_span(fragments):
    reply = "".join(fragments)
    for gold in ("2\\pi", reply[::-1]):
        score = score_reply(reply, gold)
        assert score.value in (0, 1)
        assert score.span is None or reply[slice(*score.span)] == score.prediction


@pytest.mark.parametrize(
    "expression",
    ["9^{9^{9^{9}}}", "(10^{300})!", "e^{e^{e^{99}}}", "1e999999999", "(" * 99 + "2" + ")" * 99, "9" * 9000, "1/0"],
    ids=lambda expression: expression[:12],
)
def test_extreme_expression_is_wrong_quickly_in_any_thread(expression):
    start = time.process_time()
    with ThreadPoolExecutor(2) as executor:
        scores = list(executor.map(lambda gold: score_reply(f"\\boxed{{{expression}}}", gold), ["\\sqrt{2}", "7"]))
    assert [score.value for score in scores] == [0, 0]
    assert time.process_time() - start < 2


def test_reply_is_not_executed(tmp_path):
    path = tmp_path / "created"
    assert score_reply(f"\\boxed{{1+len(open('{path}','w').name)*0}}", "1").value == 0
    assert not path.exists()


def test_plain_numbers_do_not_import_mathematics_libraries():
    code = (
        "import sys; from eyechart.scoring.values import is_same_value; "
        "print(is_same_value('1/2 m', '50 cm'), 'lark' in sys.modules, 'mpmath' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False", "False"]


@pytest.mark.parametrize("fragment", ["So 3 + 4 = 7, not an otter. ", "1, ", "\\boxed{", "$ ", "*", " "])
def test_time_is_linear_in_reply_length(fragment):
    def measure_seconds(length):
        start = time.process_time()
        score_reply("It is " + fragment * (length // len(fragment)) + "x", "otter", names=["otter", "mink"])
        return time.process_time() - start

    assert measure_seconds(48_000) < 24 * max(measure_seconds(6_000), 0.01)


@pytest.mark.parametrize(
    ("prompt", "reply", "correct_gold", "wrong_golds"),
    [
        ("What is the value?", "Answer: 12 - 5 = 7, and 7 × 2 = 14", "14", ["7", "12"]),
        ("What is the value?", "The answer is 3/4 of 20, which is 15.", "15", ["3/4"]),
        ("What percentage of users chose tea?", "Between 40% and 50%.", "40-50%", ["40", "50"]),
        ("What percentage of users chose tea?", "It ranges from 40 to 50 percent.", "40-50%", ["40", "50"]),
        ("What is the temperature?", "5 degrees below zero", "5 degrees below zero", ["5"]),
        ("What is the total?", "The total is 2 hours 30 minutes.", "2 hours 30 minutes", ["2 hours", "30"]),
        ("What is the total?", "The total is 5 ft 10 in.", "5 ft 10 in", ["5 ft"]),
        ("What is the date on the letter?", "5 March 1998", "March 5, 1998", ["March 6, 1998"]),
        ("What is the date on the letter?", "1998-03-05", "March 5, 1998", ["1990"]),
        ("What is the date on the letter?", "March 5th, 1998", "March 5, 1998", []),
        ("What time is it?", "15:45", "3:45 pm", ["1:3"]),
        ("What time is it?", "It's 7 o'clock.", "7:00", []),
        ("In which year was it founded?", "Sometime before 1990.", None, ["1990"]),
        ("How many dogs are there?", "Maybe 3, maybe 4.", None, ["3", "4"]),
        ("How many dogs are there?", "犬は3匹ではありません。", None, ["3"]),
        ("What sport are they playing?", "The people in the image are playing **soccer**.", "soccer", []),
        ("What color is the bus?", "The bus is red and white.", "red and white", ["red", "white"]),
        ("What color is the bus?", "The bus is green, while the car is red.", "green", ["red"]),
        ("What is the value?", "The answer is 5. No, it's 6.", "6", ["5"]),
        ("What is the value?", "The answer is 5. That is wrong; it should be 6.", "6", ["5"]),
        ("What is the value?", "~~5~~ 6", "6", ["5"]),
        ("What is the value?", "The value is greater than or equal to 5.", None, ["5"]),
        ("What is the value?", "The value is below 5.", "below 5", ["5"]),
        ("What is the value?", "The value must be above 5.", "above 5", ["5"]),
        ("What is the value?", "The value is between 3 and 5.", "3-5", ["3", "5", "-2"]),
        ("What is the value?", "The answer is 5, possibly 6.", None, ["5", "6"]),
        ("What is the value?", "The answer is 10 mod 3.", None, ["10", "3"]),
        ("What is the value?", "The answer is 5 choose 2.", None, ["5", "2"]),
        ("What is the value?", "The answer is log 100.", "2", ["100"]),
        ("What is the value?", "The answer is 1 in 4.", "1 in 4", ["1", "4"]),
        ("What is the value?", "The answer is 101₂.", "101₂", ["101"]),
        ("What is the value?", "The answer is 5'10\".", "5'10\"", ["5"]),
        ("What is the value?", "Answer: 4 × 3 = 12, then 12 + 1 = 13", "13", ["12"]),
        ("What is the value?", "I doubt it is 5.", None, ["5"]),
        ("What is the value?", "Il n'y a pas 3 chiens.", None, ["3"]),
        ("What is the value?", "超过5个", None, ["5"]),
        ("What sport is this?", "They are not playing tennis.", None, ["tennis"]),
        ("What sport is this?", "They aren't playing tennis.", None, ["tennis"]),
        ("What sport is this?", "They are playing table tennis.", "table tennis", ["tennis"]),
        ("What sport is this?", "They are playing tennis or squash.", None, ["tennis", "squash"]),
        ("What sport is this?", "They are playing tennis.", "playing tennis", []),
        ("What sport is this?", "He's playing golf.", "golf", []),
        ("What animal is eating?", "The giraffe is eating leaves.", "giraffe", ["leaves"]),
        ("Who is holding the umbrella?", "The man is holding a red umbrella.", "man", ["red"]),
        ("What color is the bus?", "The car is red, while the bus is green.", "green", ["red"]),
        ("What color is the bus?", "The bus is red or white.", None, ["red", "white"]),
        ("What color is the bus?", "The bus is not red and white.", None, ["red and white"]),
        ("What color is the bus?", "It is blue-green.", "blue-green", ["blue", "green"]),
        ("What color is the bus?", "The bus is red, white and blue.", "red, white, and blue", ["red"]),
        ("When was it sent?", "5 March", "March 5", ["March 5, 1998", "May 3"]),
        ("When was it sent?", "12:30 am", "00:30", ["12:30 pm"]),
        ("When was it sent?", "7 pm", "19:00", ["7 am"]),
        ("When was it sent?", "It was sent on 5 March 1998.", "March 5, 1998", ["5"]),
        ("What animal is this?", "The cat is eating a fish.", None, ["fish"]),
        ("What sport is this?", "They are playing tennis.", "tennis", []),
        ("What is in the bowl?", "The bowl contains apples.", "apples", ["bowl"]),
    ],
)
def test_whole_final_answer_matches_and_its_parts_do_not(prompt, reply, correct_gold, wrong_golds):
    if correct_gold:
        assert score_reply(reply, correct_gold, prompt=prompt).value == 1
    for gold in wrong_golds:
        assert score_reply(reply, gold, prompt=prompt).value == 0, gold


@pytest.mark.parametrize(("reply", "expected"), [("He is holding a red umbrella in his hand.", 1), ("Red umbrella", 0)])
def test_vqa_accuracy_omits_optional_parts_only_inside_sentence(reply, expected):
    assert score_reply(reply, *["umbrella"] * 10, prompt="What is the man holding?").value == expected
