"use strict";
// The view is a function of the address, `#SECTION?FACET=VALUE&search=TEXT&question=ID&limit=COUNT`: controls only
// change the address. Text is inserted only as text nodes, so it is never parsed as markup.
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const { runs, statuses, cards, images } = JSON.parse(ui.data.textContent);
const VIEW_PARAMETERS = ["search", "question", "limit"]; // every other parameter is a facet
const INITIAL_CARD_COUNT = innerWidth < 600 ? 6 : 12;
const PAGE_CARD_COUNT = 48;
const statusLabels = new Map(statuses.map(({ name, label }) => [name, label]));
const cardsById = new Map(cards.map((card) => [card.id, card]));
let renderedFilter = null;
let visibleCards = [];

const formatCount = (count) => count.toLocaleString("en");
const formatFacetName = (name) => name.replace(/^\w+:/, "");
const normalizeText = (text) => text.normalize("NFKC").toLowerCase();

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

// `lang` selects the Chinese glyphs of the characters that Chinese and Japanese share.
function renderText(className, ...content) {
  const element = createElement("div", className, ...content);
  element.dir = "auto";
  if (/\p{Script=Han}/u.test(element.textContent) && !/[\u3040-\u30ff]/.test(element.textContent)) element.lang = "zh";
  return element;
}

function renderFigure({ image, caption }) {
  const [name, url, error] = images[image];
  const content = url
    ? Object.assign(createElement("img"), { src: url, alt: name })
    : createElement("span", "placeholder", name, error && createElement("small", "", error));
  const figure = createElement("figure", "", content, caption && createElement("figcaption", "", caption));
  return Object.assign(figure, { title: name });
}

function renderField(name, content, className = "") {
  return createElement("div", `field ${className}`, createElement("span", "key", name), createElement("div", "", content));
}

function renderNeighbors(neighbors) {
  const items = neighbors.map(({ image, status, label, similarity }) => createElement(
    "div", status, renderFigure({ image }), createElement("span", "outcome", label), createElement("small", "", similarity)));
  return createElement("div", "neighbors", createElement("h4", "", "Nearest neighbors: class and similarity"), ...items);
}

function renderReply({ title, status, outcome, prompt, gold, reply = [], prediction, rule, reasoning, note }, ...extras) {
  const segments = reply.map(([kind, text]) => createElement(kind === "match" ? "mark" : "span", kind, text));
  return createElement(
    "div", `answer ${status}`,
    createElement("div", "head", createElement("h4", "", title ?? "Reply"), createElement("span", "outcome", outcome)),
    prompt && renderField("Prompt", renderText("", prompt)),
    gold && renderField("Gold", renderText("", gold)),
    renderText("reply", ...(segments.length ? segments : ["(empty)"])),
    prediction && renderField("Extracted", renderText("prediction", prediction)),
    rule && renderField("Rule", renderText("rule", rule), "detail-only"),
    reasoning && renderField("Reasoning", renderText("", reasoning), "detail-only"),
    note && createElement("small", "", note),
    ...extras,
  );
}

function renderVariation({ name, status, outcome, replies, omitted }, isDetail) {
  const label = createElement("span", "outcome", `${name}: ${outcome}`);
  if (!isDetail) return createElement("div", status, label);
  const note = omitted && createElement("small", "", `${omitted} more replies are in answers.jsonl.`);
  const content = [createElement("summary", "", label), ...replies.map((reply) => renderReply(reply)), note];
  return Object.assign(createElement("details", status, ...content), { open: replies.length === 1 });
}

function renderAnswer(answer, isDetail) {
  const { run, neighbors, variations } = answer;
  return renderReply(
    { ...answer, title: runs.length > 1 ? runs[run] : null },
    neighbors.length && renderNeighbors(neighbors),
    variations.length && createElement("div", "variations", ...variations.map((item) => renderVariation(item, isDetail))),
  );
}

function renderCard({ id, status, figures, prompt, gold, answers, facets }, isDetail) {
  let layout = figures.length > 1 ? "multiple" : "";
  if (figures.every(({ image }) => !images[image][1])) layout = "names-only";
  const badge = createElement("span", `badge ${status}`, statusLabels.get(status));
  const tags = facets.filter(([name]) => name.startsWith("tag:"));
  const tagLabels = tags.map(([name, value]) => createElement("span", "", `${formatFacetName(name)}: ${value}`));
  const body = createElement(
    "div", "body",
    createElement("div", "head", badge, createElement("span", "id", id)),
    prompt && renderText("prompt", prompt),
    renderField("Gold", renderText("", gold ?? "(none)"), "gold"),
    ...answers.map((answer) => renderAnswer(answer, isDetail)),
    createElement("div", "tags detail-only", ...tagLabels),
  );
  return createElement("article", "card", createElement("div", `figures ${layout}`, ...figures.map(renderFigure)), body);
}

function getParameters(hash = location.hash) {
  return new URLSearchParams(hash.match(/\?(.*)/s)?.[1]);
}

// The `?` keeps the browser from scrolling to the section.
function navigate(parameters, { section = "gallery", replace = false } = {}) {
  const hash = `#${section}?${parameters}`;
  if (replace) location.replace(new URL(hash, location.href));
  else location.hash = hash;
  renderView();
}

// Each key of `changes` is set to its value, or removed if that is empty.
function updateView(changes, options) {
  const parameters = getParameters();
  for (const [name, value] of Object.entries(changes)) {
    if (value) parameters.set(name, value);
    else parameters.delete(name);
  }
  navigate(parameters, options);
}

function getIds(card) {
  const replies = card.answers.flatMap((answer) => [answer, ...answer.variations.flatMap(({ replies }) => replies)]);
  return (card.ids ??= [card.id, ...replies.map(({ id }) => id)].map(normalizeText));
}

function getSearchText(card) {
  const replies = card.answers.flatMap(({ reply = [], prediction }) => [reply.map(([, text]) => text).join(""), prediction]);
  const fileNames = card.figures.map(({ image }) => images[image][0]);
  const tags = card.facets.filter(([name]) => name.startsWith("tag:")).map(([, value]) => value);
  const ids = card.answers.map(({ id }) => id);
  return (card.searchText ??= normalizeText([...ids, card.prompt, card.gold, ...replies, ...fileNames, ...tags].join("\n")));
}

// A full id selects its question. Otherwise each word, or phrase in double quotes, must occur somewhere.
function searchCards(text) {
  const query = normalizeText(text).trim();
  if (!query) return cards;
  const exactMatches = cards.filter((card) => getIds(card).includes(query));
  if (exactMatches.length) return exactMatches;
  const terms = [...query.matchAll(/"([^"]+)"|[^\s"]+/g)].map(([word, phrase]) => phrase ?? word);
  return cards.filter((card) => terms.every((term) => getSearchText(card).includes(term)));
}

function renderChip(name, values) {
  const text = values.length > 3 ? `any of ${values.length}` : values.join(" or ");
  const chip = createElement("button", "", `${formatFacetName(name)}: ${text}`, createElement("small", "", "✕"));
  chip.title = "Remove this filter";
  chip.onclick = () => {
    updateView({ [name]: null, limit: null });
    ui.facet.focus();
  };
  return chip;
}

function applyFilter(parameters) {
  const names = [...new Set(parameters.keys())].filter((name) => name !== "status" && !VIEW_PARAMETERS.includes(name));
  const hasFacet = (card, name) => card.facets.some((facet) => facet[0] === name && parameters.has(...facet));
  const search = parameters.get("search") ?? "";
  const matches = searchCards(search).filter((card) => names.every((name) => hasFacet(card, name)));
  const status = statusLabels.has(parameters.get("status")) ? parameters.get("status") : "";
  const filterByStatus = (name) => matches.filter((card) => !name || card.status === name);
  for (const button of ui.statuses.children) {
    const count = filterByStatus(button.value).length;
    const isSampled = matches.length === cards.length && count < button.total;
    button.setAttribute("aria-pressed", button.value === status);
    button.lastChild.textContent = formatCount(count) + (isSampled ? ` of ${formatCount(button.total)}` : "");
  }
  const facets = [...parameters].filter(([name]) => names.includes(name));
  ui.facet.value = facets.length === 1 ? JSON.stringify(facets[0]) : "";
  if (ui.facet.selectedIndex < 0) ui.facet.value = "";
  if (ui.search.value !== search) ui.search.value = search;
  ui.chips.replaceChildren(...names.map((name) => renderChip(name, parameters.getAll(name))));
  visibleCards = filterByStatus(status);
  ui.count.textContent = `${formatCount(visibleCards.length)} of ${formatCount(cards.length)}`;
  ui.cards.replaceChildren();
}

function renderGridCard(card) {
  const element = Object.assign(renderCard(card, false), { tabIndex: 0, ariaHasPopup: "dialog" });
  element.addEventListener("click", () => String(getSelection()) || updateView({ question: card.id }));
  element.addEventListener("keydown", (event) => {
    if (!["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    updateView({ question: card.id });
  });
  return element;
}

function renderView() {
  const parameters = getParameters();
  const filter = JSON.stringify([...parameters].filter(([name]) => name !== "question" && name !== "limit"));
  if (filter !== renderedFilter) applyFilter(parameters);
  renderedFilter = filter;
  const limit = Math.max(parseInt(parameters.get("limit")) || 0, INITIAL_CARD_COUNT);
  while (ui.cards.children.length > limit) ui.cards.lastChild.remove();
  ui.cards.append(...visibleCards.slice(ui.cards.children.length, limit).map(renderGridCard));
  ui.more.hidden = limit >= visibleCards.length;

  const card = cardsById.get(parameters.get("question"));
  if (card && card !== ui.detail.card) {
    ui.detail.replaceChildren(ui.close, renderCard(card, true));
    if (!ui.detail.open) ui.detail.showModal();
  }
  if (!card) ui.detail.close();
  ui.detail.card = card;
}

function showSection() {
  const section = document.getElementById(location.hash.slice(1).split("?")[0]);
  section?.scrollIntoView();
  section?.focus({ preventScroll: true });
}

const allStatuses = { name: "", label: "all", total: statuses.reduce((sum, { total }) => sum + total, 0) };
for (const { name, label, total } of [allStatuses, ...statuses]) {
  const button = Object.assign(createElement("button", name, label, createElement("small")), { value: name, total });
  button.addEventListener("click", () => updateView({ status: name, limit: null }));
  ui.statuses.append(button);
}
const facetGroups = Map.groupBy(cards.flatMap((card) => card.facets), ([name]) => name);
facetGroups.delete("status");
const optionGroups = [...facetGroups].map(([name, facets]) => {
  const label = formatFacetName(name);
  const values = [...new Set(facets.map(([, value]) => value))].sort();
  const options = values.map((value) => new Option(`${label}: ${value}`, JSON.stringify([name, value])));
  return Object.assign(createElement("optgroup", "", ...options), { label });
});
ui.facet.append(...optionGroups.sort((left, right) => left.children.length - right.children.length));

ui.facet.addEventListener("change", () => {
  const parameters = [...getParameters()].filter(([name]) => name === "status" || name === "search");
  navigate(new URLSearchParams(ui.facet.value ? [...parameters, JSON.parse(ui.facet.value)] : parameters));
});
// One search is one history entry, however many keys it takes.
ui.search.addEventListener("input", () =>
  updateView({ search: ui.search.value, limit: null }, { replace: getParameters().has("search") }));
ui.more.addEventListener("click", () => {
  const count = ui.cards.children.length;
  updateView({ limit: count + PAGE_CARD_COUNT }, { replace: true });
  ui.cards.children[count].focus();
});
const closeDetail = () => updateView({ question: null });
ui.close.addEventListener("click", closeDetail);
ui.detail.addEventListener("click", (event) => event.target === ui.detail && closeDetail());
ui.detail.addEventListener("cancel", closeDetail);
ui.detail.addEventListener("close", () => ui.detail.card && !ui.detail.open && closeDetail()); // closed without `cancel`
document.addEventListener("click", (event) => {
  const hash = event.target.closest("a")?.getAttribute("href");
  if (!hash || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  // A link with parameters replaces the filter, and a link to a section keeps it.
  navigate(getParameters(hash.includes("?") ? hash : location.hash), { section: hash.slice(1).split("?")[0] });
  showSection();
});
// `popstate` precedes the browser's restoration of the scroll position, which needs the cards in place.
for (const type of ["popstate", "hashchange"]) addEventListener(type, renderView);
renderView();
if (performance.getEntriesByType("navigation")[0]?.type === "navigate") showSection();
