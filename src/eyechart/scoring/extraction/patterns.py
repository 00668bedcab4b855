"""Patterns for the English and Chinese phrases that declare, assert, negate or list an answer."""

import re
from functools import partial

from eyechart.scoring.extraction.vocabulary import HAN, MEASURE_WORDS

_compile = partial(re.compile, flags=re.IGNORECASE)


_ADVERB = r"(?:most |very )?(?:[a-z]+ly|indeed|also|still|just|therefore|thus|then|now)"
_DETERMINER = rf"(?:an?|the|option|choice|letter|about|一?[{MEASURE_WORDS}]|选项)"
_FILLER = rf"(?:[ :(\['\n-]|{_ADVERB}\b|{_DETERMINER}(?![a-z]))*+"
_COPULA = r"(?:\b(?:is|are|was|be)|'s)"
_OR = r"\bor\b|或者?是?|还是"
_HEDGE = r"(?:maybe|perhaps|possibly|(?:it )?(?:could|might|may)(?: also)? be|可能是?|也许是?)"

# Anywhere in a reply.
ANSWER_CUE = _compile(
    r"⟦|(?<!wrong )(?<!incorrect )(?<!other )(?<!possible )(?<!least likely )(?<!least )"
    r"\b(?:answers?|ans|(?:correct|right|best|final|my|likely|closest|appropriate|matching) "
    r"(?:options?|choices?|letters?|match|ones?))"
    r"(?: (?:to|for) [^.:\n]{1,60}?| here)?\*{0,3} ?"
    r"(?:[:=\n-]|(?:is|are|'s|(?:would|should|must|will|has to|seems to) be)\b)"
    r"|(?<![a-z] )\b(?:option|choice|conclusion|prediction)\*{0,3}:|\bchange (?:my answer|it|that) to"
    rf"|\b(?:i|we)(?:'d|'ll|'m| would| will| must| am)?(?: {_ADVERB})? "
    r"(?:choose|pick|select|prefer|go(?:ing)? with|answer)\b"
    r"|(?:答案|回答|正确的?选项|结论)(?:应该?|就)?\*{0,3} ?[是为选:\]\n]|答:|(?:正确|最[^\s,.]{1,6})的(?:选项)?是"
    r"|(?<![不别能误])选择?(?![项择])"
)
REVISION = _compile(
    r"\b(?:wait|on (?:second|closer)|correction|i meant?|scratch that|oops|my mistake|no, sorry)\b|等等|不对,|更正"
    r"|[.!] (?:no, it(?:'s| is)\b(?! not)|that(?:'s| is| was) (?:wrong|incorrect)\b)"
    r"|(?:[.,\n] ?|\b(?:it is|it's|this is|but) |[它这])(?:actually|其实|实际上)"
)
REFUSAL = _compile(
    r"(?:\bnot|cannot|n't|unable|impossible|hard|difficult|no way)(?: \w+){0,3}? "
    r"(?:tell|say|know|knowing|sure|certain|determined?|identify|identified|answer|help|assist|view|decide|provide"
    r"|comfortable)\b"
    r"|\b(?:sorry|apologi[sz]e|unsure|unclear|no idea|as an ai|not enough|too blurry)\b"
    r"|无法|不能(?:确定|判断|回答)|不确定|不知道|看不清|难以|抱歉|对不起"
)
CLAUSE_BREAK = _compile(
    r"[.,;!?\n] ?| - |\b(?:(?<!anything )(?<!\ball )but|so|because|since|however|though|although)\b|但|而是|所以|因此"
)
CONCLUSION = _compile(
    r"\b(?:so|therefore|thus|hence|overall|in conclusion|in total|leaves|leaving)\b"
    r"|所以|因此|综上|故(?![宫事居])|[一总]共"
)
HYPOTHETICAL = _compile(
    r"\b(?:if|whether|unless|suppose|consider|thought|(?<!\bi )(?:would|might|may) think|"
    r"(?:many|some|people|others) (?:would|might|may) (?:say|guess|assume|argue)|"
    r"(?<!other )(?<!correct )(?<!right )(?:options|choices) (?:are|include))\b"
    r"(?! (?:i|you|we) )|如果|假如|是否|是不是|以为"
)
QUESTION = _compile(r"\W*(?:is|are|does|do|could|can|would|what|which|why|how)\b")

# Before a mention.
NEGATION = _compile(
    r"(?:\b(?:not|no|never|neither|nor|without|cannot|unlike|than|unlikely|except|instead of|rul\w+ out|eliminat\w+"
    r"|i doubt|doubtful|(?:anything|all) but|hardly|far from(?= an? )"
    r"|(?:wrong|incorrect|worst|least likely) (?:answer|guess)(?= is)"
    r"|exclud\w+|(?:similar|related|compared|opposed) to|(?:confused|mistaken) \w+|which resembles)|n't)"
    r"(?! only| doubt| wait)(?: (?:an?|the|any|be|to|it|it's|this|that|is|as|of|like|look|seem|appear|think|believe|see"
    r"|show|say|choose|pick|select|option|answer|image|picture|photo|call|contain|[a-z]+ly)\b)*+"
    rf"(?: (?!is |are )[a-z]+)?[ :(\[']*$|(?:不(?!过|错|同)|并非|而非|没有|排除)[{HAN}]{{0,5}}[ (]*$"
)
ASSERTION = _compile(
    rf"(?:{_COPULA}|\b(?:shows?|depicts?|like|as|say|think|believe|guess|see|called|probably|likely|definitely|maybe"
    r"|perhaps|actually|meant?|(?:wait|sorry|oops|mistake|specifically),|to the|equals|gives|get"
    rf"|(?:image|photo|picture|species|type|kind|total) of)|[=:是为有]|觉得){_FILLER}$"
)
PREPOSITION = _compile(rf"(?:\b(?:on|in|at|by|near|with|beside|behind|under|next to|front of|from)\b|在){_FILLER}$")
LINE_START = _compile(r"(?:\A|\n)(?:[\s(\[>•'-]|\d\. |option|choice|选项|an? |the )*+$")
LIST_HEADING = _compile(r"(?:(?<!\bis)(?<![是为]):|(?:options|choices|选项)[^\n]{0,20}\n)\s*+\S{0,3} ?$")
OR_BEFORE = _compile(rf"(?:{_OR})(?: {_HEDGE})?{_FILLER}$")
FILLER = _compile(rf",?{_FILLER}(?:(?:it|this|that) ?{_COPULA}{_FILLER})?")

# After a mention.
REJECTION = _compile(
    rf"[ )\]]*(?:[:,(-] ?|(?:which|this|that|it) |(?:is|are|was|seems?|looks?|would be|can be|both|all|{_ADVERB}) )*+"
    r"(?:worse|less (?:likely|accurate|plausible)\b"
    r"|wrong|incorrect|unlikely|impossible|ruled out|eliminated|excluded|absent|[✗❌]|(?<=[:(-] )no(?=[.,\n]|$)"
    r"|(?:(?:is|are|does|do|would|can)(?:n't| ?not)|(?<!, )not|can't)(?: be| an?| the)?"
    r"(?: (?:correct|right|it|answer|match|fit|apply|present|visible|shown|possible|likely)\b|(?=[.,]|$)))"
    r"|\? no\b|[ ):]*(?:选?项)?[都均也是]?(?:明显|显然)?(?:不符|不对|不正确|错|不是|不可能|可以?排除|排除)"
)
ENDORSEMENT = _compile(
    r"[ )\]]*(?:[:,(-] ?|(?:which|this) "
    rf"|(?:is|are|both|all|seems?|looks|would be|must be|to be|appears|the|my|most|{_ADVERB}) )++"
    r"(?:correct|answer|(?:best|right|final|closest|likely) (?:answer|option|choice|match|fit|one)|right(?=[.,]|$))\b"
    r"|[ )]*(?:(?:fits|matches) best|[✓✔✅])|[ ):]*(?:选?项)?[是为]?(?:正确|最?符合|对的)"
)
CONDITION = _compile(r"[ )]*(?:only (?:if|when)|would (?:have|need|show|require))\b")
CLAUSE_END = _compile(r"[ )\]'⟧%]*(?:选?项)?(?:[.,;:!(\n]|- |$|because\b|since\b|as\b|因为)")
LINE_END = _compile(r"[ )\]'.!]*(?:\n|$)")
VERB = _compile(r"[ )]*(?:(?:is|has|have|was|does|would|seems|looks|can)(?:n't)?\b|选?项|[是不错])")
OR_AFTER = _compile(rf"[ ,(⟧)?]*(?:{_OR})(?! so\b| rather)")

# Between two mentions.
LIST_GAP = _compile(rf"(?:[ ,;/&、()\[\]⟦⟧']|{_OR}|\b(?:and|nor)\b|{_HEDGE}|{_DETERMINER}|[和与及项也])*+")
SEPARATOR = _compile(r"[,;/&、和与及或是]|and|or|be|ly")
LINE_GAP = _compile(r"[ .,]*\n[ •-]*(?:\d+[.)] |\()?")
LABEL_GAP = _compile(r"[ .:,、()\[\]⟦⟧'-]*(?:选?项)?(?P<copula>is |是)?(?:an? |the )?[ :(]*")
