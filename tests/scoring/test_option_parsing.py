"""Options, sets of options and yes/no, through the default scorer. The cases are model-labelled."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyechart.scoring.extraction.languages import load_languages
from eyechart.scoring.scorers.base import ScoringContext
from eyechart.scoring.scorers.default import DEFAULT_SCORER
from eyechart.text import split_reasoning
from eyechart.types import Answer

FRUITS = ("pear", "plum", "mango", "lime")
BOXES = ("Box A", "Box B")
POINTS = ("Point A", "Point B", "Point C", "Point D")
DEPTHS = ("A is closer", "B is closer")
IMAGES = ("the second image", "the third image")
NUMBERS = ("2", "3", "4", "25")
FORMULAS = ("$\\frac{\\sqrt{2}}{2}$", "$2 \\sqrt{3}$", "$y = x$", "$y = -x$", "$2^5$")
deterministic = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def score_reply(reply, kind="choice", options=FRUITS, prompt="", gold="A", **fields):
    answer = Answer(id="1", images=(), prompt=prompt, kind=kind, gold=gold, options=options, reply=reply, **fields)
    return DEFAULT_SCORER.score_answers([answer], ScoringContext())[0]


@pytest.mark.parametrize(
    ("options", "reply", "expected"),
    [
        (BOXES, "Box B more accurately encloses it. Box A is too wide.", "B"),
        (BOXES, "Box A cuts off the tail. Box B fits the animal better.", "B"),
        (BOXES, "While Box A covers the head, Box B is the better fit.", "B"),
        (BOXES, "Box A is a good match at the top. Box B, however, is more accurate overall.", "B"),
        (BOXES, "Box A surrounds a cup, while Box B surrounds a chair.", None),
        (BOXES, "Neither box A nor B encloses it. Box A has a cup, while Box B has a chair.", None),
        (BOXES, "Box A is less accurate. Box B is also loose.", None),
        (BOXES, "Box A fits the width better. Box B fits the height better.", None),
        (DEPTHS, "A is closer than area B", "A"),
        (DEPTHS, "Judging by size, point B appears nearer than point A. Point A is on the hill.", "B"),
        (DEPTHS, "Point B is farther away than point A.", None),
        (POINTS, "Point A is on the lid.\nPoint C is on the spout.\n\nSo Point C corresponds to the mark.", "C"),
        (POINTS, "The mark corresponds to Point D. Points A, B and C lie on the hull.", "D"),
        (POINTS, "On the pot:\n- Point A is on the lid\n- Point B is on the base", None),
        (IMAGES, "The third image is most similar to the first. The second image shows a barn.", "B"),
        (IMAGES, "The second image shows a barn. The third image shows a mill.", None),
        (IMAGES, "The third image (C) is most similar to the first image (A).", "B"),
        (IMAGES, "The second image is dark. So the third one is the best match.", "B"),
        (IMAGES, "Image 3", "B"),
        (FRUITS, "Option A would be green. Option C would be orange. Option B fits.", "B"),
        (IMAGES, "(B) the second image", None),
        (IMAGES, "I apologize, but I will not analyze the third image. The third image shows a face.", None),
        (("left", "right"), "It moves to the right. This is clear because the cup shifts to the left.", "B"),
        (FRUITS, "The plum is the best match. A pear would be longer, and a lime is green.", "B"),
        (FRUITS, "B. plum\n\nA pear is longer, so the pear fits other photos better.", "B"),
        (FRUITS, "The best way to tell a pear is its neck. It looks like a lime.", None),
        (FRUITS, "Option A is a pear, which is green. Option B is a plum, which is purple.", None),
        (FRUITS, "A is worse than B.", None),
        (FRUITS, "Answer: B\nOther possible answers: C", "B"),
        (FRUITS, "B: purple skin", "B"),
        (FRUITS, "Plum - a purple fruit", "B"),
        (FRUITS, "B. pear\n\nIt is long, so it is a pear.", None),
        (NUMBERS, "We have x = a. The rest follows.", None),
        (FRUITS, "Vitamin C is the best reason to eat it.", None),
        (('"red Fox"', '"Red Fox"'), 'B. "Red Fox"\n\nEach word has a capital.', "B"),
        (("yes", "no"), "I cannot tell. It could be either A (yes) or B (no).", None),
    ],
)
def test_prose_about_several_options_gives_its_verdict(options, reply, expected):
    assert score_reply(reply, options=options).prediction == expected


def test_fitting_option_does_not_answer_negative_question():
    reply = "The pear fits the bowl best. The lime stands apart."
    assert score_reply(reply, prompt="Which fruit does not belong?").prediction is None


@pytest.mark.parametrize(
    ("options", "reply", "expected"),
    [
        (FORMULAS, "It is $\\boxed{\\dfrac{\\sqrt{2}}{2}}$.", "A"),
        (FORMULAS, "2√3", "B"),
        (FORMULAS, "The side is $12\\sqrt{3}$.", None),
        (FORMULAS, "The side is $1 + 2\\sqrt{3}$.", None),
        (FORMULAS, "The line is y=-x.", "D"),
        (FORMULAS, "The line is y = x + 1.", None),
        (FORMULAS, "2⁵", "E"),
        (FORMULAS, "The answer is $\\frac{1}{\\sqrt{2}}$.", "A"),
        (FORMULAS, "\\boxed{32}", "E"),
        (FORMULAS, "\\boxed{31} or \\boxed{32}", None),
        (("1/2", "1/3"), "0.5", "A"),
        (("1/2", "1/3"), "0.4", None),
        (("1/2", "2/4"), "0.5", None),
        (("$30^{\\circ}$", "$40^{\\circ}$"), "The angle is 40° here.", "B"),
        (("$3 \\mathrm{~cm}$", "$4 \\mathrm{~cm}$"), "The side is 4 cm long.", "B"),
        (("$3: 2$", "$8: 5$"), "The ratio is \\boxed{8:5}.", "B"),
        (NUMBERS, "2⁵", None),
        (NUMBERS, "2½", None),
        (NUMBERS, "It is 3π.", None),
        (NUMBERS, "Answer: 2 + 2 = 4", "C"),
        (NUMBERS, "The radius is 3, so the area is \\boxed{9\\pi}.", None),
        (NUMBERS, "The radius is 3. The answer is 6.", None),
        (NUMBERS, "The answer is **3**.", "B"),
        (NUMBERS, "- 3", "B"),
    ],
)
def test_formula_matches_whole_option_only(options, reply, expected):
    assert score_reply(reply, options=options).prediction == expected


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        ("Is there a vase in the image?", "The image does not contain a vase.", "no"),
        ("Is there a vase in the image?", "There isn't any vase here, but there is a jug.", "no"),
        ("Is there a vase in the image?", "There does not appear to be a vase in this photo.", "no"),
        ("Is there a vase in the image?", "A vase is not visible.", "no"),
        ("Is there a vase in the image?", "I can't see any vases.", "no"),
        ("Is there a vase in the image?", "The picture contains two blue vases on a shelf.", "yes"),
        ("Is there a vase in the image?", "The image shows a table with a vase on it.", "yes"),
        ("Is there a vase in the image?", "The image shows a table without a vase.", None),
        ("Is there a vase in the image?", "The image shows a table, but no vase.", "no"),
        ("Is there a vase in the image?", "There is no vase on the table.", None),
        ("Is there a vase in the image?", "There might be a vase.", None),
        ("Is there a vase in the image?", "I can't tell if there is a vase.", None),
        ("Is there a vase in the image?", "I cannot see the image.", None),
        ("Is there a vase in the image?", "If there is a vase, it is hidden.", None),
        ("Is there a dog in the image?", "There is a hot dog.", None),
        ("Is there a dog in the image?", "There is a dog bowl.", None),
        ("Is there a key in the image?", "There is a key ring.", None),
        ("Does the image contain a bus?", "I see a bus.", "yes"),
        ("Does the cat have a collar?", "The cat has no collar.", "no"),
        ("Does the man wear a hat?", "The man is wearing a hat.", "yes"),
        ("Is the car red?", "It is not red.", "no"),
        ("Is the car red?", "The car is red.", "yes"),
        ("Is the car red?", "The bus is red.", None),
        ("Is the car red?", "There is no red car.", None),
        ("Is the cat left of the dog?", "The dog is left of the cat.", None),
        ("Is this a desert rose?", "It is a rose.", None),
        ("Is this a collie?", "It seems to be a collie, but it is a sheltie.", None),
    ],
)
def test_restated_question_gives_yes_or_no(question, reply, expected):
    assert score_reply(reply, "yesno", prompt=f"{question} Answer yes or no.").prediction == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Aではありません。正解はCです。", "C"),
        ("Bが正解です。Aは違います。", "B"),
        ("答えはBかCです。", None),
        ("A가 아닙니다. 정답은 D입니다.", "D"),
        ("A resposta correta é a B.", "B"),
        ("No es la A, es la C.", "C"),
        ("La respuesta a la pregunta es C porque es naranja.", "C"),
        ("La respuesta es B o C.", None),
        ("La respuesta no es B.", None),
        ("Ce n'est pas A. C'est D.", "D"),
        ("B ist falsch. Richtig ist C.", "C"),
        ("Wenn sie grün wäre, ist die Antwort D.", None),
        ("La risposta giusta è D, non B.", "D"),
        ("Правильный ответ: C", "C"),
        ("Ответ — B.", "B"),
        ("B не подходит.", None),
        ("الإجابة الصحيحة هي C", "C"),
        ("सही उत्तर B है।", "B"),
        ("उत्तर B नहीं है।", None),
        ("Doğru cevap C'dir.", "C"),
        ("Jawabannya adalah D.", "D"),
        ("คำตอบคือB", "B"),
        ("Poprawna odpowiedź to C.", "C"),
        ("B is niet juist.", None),
        ("Die Schale ist lila.\nAnswer: B", "B"),
        ("C. Sie ist orange.", "C"),
        # Languages that the table lacks.
        ("B ei ole oikein. Oikea vastaus on C.", None),
        ("B är inte korrekt.", None),
        ("B, nem. A helyes válasz C.", None),
        ("Δεν είναι plum.", None),
        ("B si sahihi.", None),
        ("Vastaus: C", "C"),
    ],
)
def test_other_language_gives_chosen_letter_or_none(reply, expected):
    assert score_reply(reply).prediction == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Nein.", "no"),
        ("**Ja**, dort ist eine Biene.", "yes"),
        ("Die Antwort ist nein.", "no"),
        ("Non, il n'y a pas d'abeille.", "no"),
        ("Oui et non.", None),
        ("Oui ou non ?", None),
        ("Sí, no hay duda.", "yes"),
        ("No, no hay ninguna abeja.", "no"),
        ("Si hay luz, se ve.", None),
        ("Não.", "no"),
        ("Não sei.", None),
        ("Нет, не могу сказать.", None),
        ("Да.", "yes"),
        ("네, 있습니다.", "yes"),
        ("हाँ।", "yes"),
        ("لا", "no"),
        ("Hayır", "no"),
        ("Không.", "no"),
        ("Kyllä.", None),
    ],
)
def test_other_language_gives_yes_or_no(reply, expected):
    assert score_reply(reply, "yesno").prediction == expected


def test_no_word_means_yes_in_one_language_and_no_in_another():
    languages = load_languages()
    for word in ("tak", "nie", "si", "no", "ja", "ya", "네", "không"):
        assert not (
            any(entry.yes.fullmatch(word) for entry in languages)
            and any(entry.no.fullmatch(word) for entry in languages)
        )


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),
        ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
    ],
)
def test_reasoning_is_never_graded(start, end):
    assert split_reasoning(f"{start}Answer: A{end}C") == (f"{start}Answer: A", "C")
    assert split_reasoning(f"{start}Answer: A") == (f"{start}Answer: A", "")
    assert score_reply(f"{start}Answer: A{end}C").prediction == "C"
    assert score_reply(f"Answer: A{end}C").prediction == "C"
    assert score_reply(f"C\n{start}Answer: A{end}").prediction == "C"
    assert score_reply(f"{start}Answer: A{end}").is_unreadable
    assert score_reply(f"{start}Answer: A", finish_reason="length").is_unreadable


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Let's look closely.\n\n**Question:** What is on the plate?\n\nThe skin is purple.\n\nAnswer: B", "B"),
        ("The text in the image reads:\nQuestion: What is on the plate?\nAnswer: B", "B"),
        ("Sure!\n### Question:\nWhat is on the plate?\n### Answer:\nB", "B"),
        ("The plate holds one small purple fruit.\nQuestion: Which fruit is shown?\nAnswer: B", "B"),
        ("Let me transcribe it and then answer:\n\n**Question:** What is on the plate?\nAnswer: B", "B"),
        ("Answer: B\n\n**Question:** What is beside it?\nAnswer: D", "B"),
        ("B\n\n**Question:** What is beside it?\nAnswer: D", "B"),
        ("The image shows a ripe plum.\nQuestion: What is beside it?\nAnswer: D", "B"),
    ],
)
def test_question_heading_ends_reply_only_after_answer(reply, expected):
    assert score_reply(reply, prompt="Which fruit is shown?").prediction == expected


@pytest.mark.parametrize(("choice_mass", "expected"), [(3e-6, None), (0.0, None), (0.4, "yes"), (None, "yes")])
def test_likelihood_needs_probability_on_choices(choice_mass, expected):
    score = score_reply("yes", "yesno", gold="yes", probabilities=(2 / 3, 1 / 3), choice_mass=choice_mass)
    assert (score.prediction, score.value, score.is_unreadable) == (expected, float(bool(expected)), not expected)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("AC", "AC"),
        ("C, A", "AC"),
        ("a, c", "AC"),
        ("B", "B"),
        ("A and C", "AC"),
        ("A、C", "AC"),
        ("ABCD", "ABCD"),
        ("Answer: AC", "AC"),
        ("答案是AC。", "AC"),
        ("\\boxed{A, C}", "AC"),
        ('{"answer": ["C", "A"]}', "AC"),
        ("The correct options are (A), (C), and (D).", "ACD"),
        ("The answers are A and C. B is wrong.", "AC"),
        ("Answer: A and C, not B.", "AC"),
        ("A and C are correct, but B is wrong.", "AC"),
        ("A, C\n\nThe plum is missing.", "AC"),
        ("A. pear\nC. mango", "AC"),
        ("Answer:\nA. pear - it is long\nC. mango - it is orange", "AC"),
        ("A: correct\nB: incorrect\nC: correct\nD: incorrect", "AC"),
        ("I see a pear and a mango.", "AC"),
        ("Answer: A, B. Wait, final answer: A, C", "AC"),
        ("Die Antworten sind A und C.", "AC"),
        ("A or C", None),
        ("Answer: A and maybe C", None),
        ("Answer: A. C is also correct.", None),
        ("Answer: A as well as C", None),
        ("Answer: A to C", None),
        ("All except B", None),
        ("A, F", None),
        ("A. pear\nB. plum\nC. mango\nD. lime", None),
        ("I cannot tell.", None),
    ],
)
def test_multiselect_gives_exact_set(reply, expected):
    score = score_reply(reply, "multiselect", gold="AC")
    assert (score.prediction, score.value) == (expected, float(expected == "AC"))


@pytest.mark.parametrize("reply", ["A", "A, C,", "Answer: A, C and"])
def test_truncated_list_is_unreadable(reply):
    assert score_reply(reply, "multiselect", finish_reason="length").is_unreadable


@pytest.mark.parametrize(
    ("kind", "reply", "excerpt", "rule"),
    [
        ("choice", "B", "B", "exact"),
        ("choice", "\n Plum. ", "Plum", "exact"),
        ("choice", "<think>A？</think>“Hmm” &amp; so…  答案：Ｂ", "Ｂ", "declared"),
        ("choice", "So $\\boxed{\\text{B}}$", "B", "boxed"),
        ("choice", '{"why": "A is long", "answer": "B"}', "B", "json"),
        ("choice", "A? <answer> plum </answer>", "plum", "tag"),
        ("choice", "The plum fits best. The pear is long.", "plum", "opening_sentence"),
        ("yesno", "No.", "No", "exact"),
        ("yesno", "Well. There is no bee.", "There is no bee", "restatement"),
        ("multiselect", "Answer: AC.", "AC", "declared"),
    ],
)
def test_score_has_span_and_rule(kind, reply, excerpt, rule):
    score = score_reply(reply, kind, prompt="Is there a bee?")
    assert (reply[slice(*score.span)], score.rule) == (excerpt, rule)


FRAGMENTS = [
    *FRUITS,
    *"ABCa \n.,:()*—。Ｂ½²",
    "Answer",
    " and ",
    " fits best",
    "\\boxed{",
    "}",
    "&amp;",
    "no",
    "正解は",
    "<think>",
]
REPLIES = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=20).map("".join)


@deterministic
@given(REPLIES, st.sampled_from(["choice", "multiselect", "yesno"]), st.sampled_from([FRUITS, FORMULAS, ("", "")]))
def test_prediction_has_span_inside_reply_and_ignores_gold(reply, kind, options):
    score = score_reply(reply, kind, options, "Is there a pear?")
    assert score.prediction == score_reply(reply, kind, options, "Is there a pear?", gold="B").prediction
    if score.prediction is not None:
        assert 0 <= score.span[0] < score.span[1] <= len(reply)
        assert score.rule


@pytest.mark.parametrize("kind", ["choice", "multiselect", "yesno"])
@pytest.mark.parametrize("unit", ["\\boxed{", "Box A fits best. ", "Antwort B, ", "\n**Question:** x", "no, "])
def test_time_is_linear_in_reply_length(kind, unit):
    def measure_seconds(length):
        start = time.process_time()
        score_reply(unit * (length // len(unit)), kind, BOXES, "Is there a box?")
        return time.process_time() - start

    assert measure_seconds(8_000) < 24 * measure_seconds(1_000) + 0.1


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        ("choice", "The answer is B. No, sorry, C.", "C"),
        ("choice", "I doubt it is B.", None),
        ("choice", "Anything but B.", None),
        ("choice", "Many would say the answer is A, but it is C.", "C"),
        ("choice", "~~A~~ B", "B"),
        ("yesno", "No, I cannot view images.", None),
        ("choice", "The answer is B. No, it's C.", "C"),
        ("choice", "The answer is B. My mistake, C.", "C"),
        ("choice", "The answer is B. That's wrong. It should be C.", "C"),
        ("choice", "All but B.", None),
        ("choice", "The wrong answer is B.", None),
        ("choice", "The least likely answer is B.", None),
        ("choice", "It is far from a plum.", None),
        ("choice", "It's hardly a plum.", None),
        ("yesno", "Yes. No, it's a dog.", "no"),
        ("yesno", "No, sorry, I can't help.", None),
        ("multiselect", "~~A~~, B, C", "BC"),
        ("multiselect", "Anything but A.", None),
    ],
)
def test_retracted_or_rejected_answer_is_not_prediction(kind, reply, expected):
    assert score_reply(reply, kind).prediction == expected


@pytest.mark.parametrize("reply", ["Yes, it is.", "No, there isn't.", "No, they do not."])
def test_yes_no_fast_path_equals_full_parse(reply):
    assert score_reply(reply, "yesno") == score_reply(reply + " ", "yesno")
