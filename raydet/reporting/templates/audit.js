// The review in audit.html. Names from the user's data only ever go into `textContent`.
"use strict";
const byId = id => document.getElementById(id);
const page = document.body.dataset;
const WORDS = {accept: "Accepted", reject: "Rejected"};

// What makes two findings the same. Ranks, scores and folders change when an audit is written again.
function identityOf(finding) {
  const image = [finding.file_name.split("/").pop(), finding.image_checksum ?? finding.file_name];
  const boxes = [finding.bbox, finding.kind === "bad_box" ? finding.suggested_bbox : []];
  return JSON.stringify([finding.kind, image, finding.labelled_as, finding.suggested, boxes.flat().map(Math.round)]);
}

const earlier = JSON.parse(page.earlier);  // the decisions of earlier rounds

// Later changes can bring an accepted finding back. It is then a new question, so a key counts the times before.
const timesBefore = new Map();
for (const identity of earlier.map(identityOf)) timesBefore.set(identity, (timesBefore.get(identity) ?? 0) + 1);
const keyOf = finding => `${identityOf(finding)} ${timesBefore.get(identityOf(finding)) ?? 0}`;

const items = [...document.querySelectorAll("#crops figure")].map(figure => {
  const finding = JSON.parse(figure.dataset.finding);
  return {figure, finding, key: keyOf(finding), boxes: JSON.parse(figure.dataset.boxes)};
});
const keysOnPage = new Set(items.map(item => item.key));
const decisions = new Map();  // by key
const undoStack = [];
let loadedExtras = [];  // loaded decisions on findings that this page does not show
let current = items[0];
let hasStorage = true;
let isUnsaved = false;

// Keeping decisions. All local pages share one storage, and each decision has a key, so tabs cannot undo each other.

const PREFIX = `raydet-audit ${page.audit} `;
const EXTRAS = `loaded ${page.edition}`;

function withStorage(action) {
  try {
    return action(localStorage);
  } catch {  // it is switched off, or full
    hasStorage = false;
    byId("no-storage").hidden = false;
    return null;
  }
}

function keep(key, value) {
  withStorage(storage => value ? storage.setItem(PREFIX + key, value) : storage.removeItem(PREFIX + key));
}

function recall() {
  if (!hasStorage) return;
  withStorage(storage => {
    for (const key of keysOnPage) decisions.set(key, storage.getItem(PREFIX + key));
    loadedExtras = JSON.parse(storage.getItem(PREFIX + EXTRAS) ?? "[]");
  });
}

function record(key, decision) {
  decisions.set(key, decision);
  keep(key, decision);
  isUnsaved = true;
}

// Saving and loading

function save() {
  const decided = new Map(items.filter(item => decisions.get(item.key)).map(item => [item.key, item.finding]));
  const ours = [...decided].map(([key, finding]) => ({...finding, decision: decisions.get(key)}));
  const all = [...earlier, ...loadedExtras, ...ours];
  if (!all.length) return say("There is no decision to save yet.");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(all, null, 1) + "\n"], {type: "application/json"}));
  link.download = "decisions.json";
  link.click();
  isUnsaved = false;
  const others = all.length > ours.length ? `, ${all.length - ours.length} of them from earlier rounds` : "";
  say(`Downloading decisions.json. Decisions in it: ${all.length}${others}. Name it in your job's data.corrections.`);
}

async function load(file) {
  let entries;
  try {
    const times = new Map();
    entries = JSON.parse(await file.text()).map(entry => {
      const identity = identityOf(entry), before = times.get(identity) ?? 0;
      times.set(identity, before + 1);
      return {entry, key: `${identity} ${before}`};
    });
  } catch {
    return say(`${file.name} is not a list of decisions, as this page saves it. Nothing was loaded.`);
  }
  entries = entries.filter(({entry}) => Object.hasOwn(WORDS, entry.decision));
  const ours = entries.filter(({key}) => keysOnPage.has(key));
  if (!ours.length) return say(`${file.name} has no decision on this page's findings. Nothing was loaded.`);
  undoStack.push({item: current, before: ours.map(({key}) => [key, decisions.get(key)]), extras: loadedExtras});
  for (const {entry, key} of ours) record(key, entry.decision);
  const known = new Set([...earlier, ...loadedExtras].map(identityOf));
  const extras = entries.filter(({entry, key}) => !keysOnPage.has(key) && !known.has(identityOf(entry)));
  setExtras([...loadedExtras, ...extras.map(({entry}) => entry)]);
  show(nextUndecided(0) ?? current);
  say(`Loaded from ${file.name}: ${ours.length}. They replace those that you had on the same findings.`);
}

function setExtras(entries) {
  loadedExtras = entries;
  keep(EXTRAS, entries.length ? JSON.stringify(entries) : null);
}

// Showing

const visible = () => items.filter(item => !item.figure.hidden);

function say(text) {
  byId("message").textContent = text;
}

function place(frame, classes, percentages) {
  const element = frame.appendChild(document.createElement("div"));
  element.className = classes;
  for (const [side, value] of Object.entries(percentages)) element.style[side] = `${value}%`;
  return element;
}

function drawBoxes(frame, boxes) {
  const picture = frame.firstElementChild;
  frame.style.setProperty("--aspect", picture.getAttribute("width") / picture.getAttribute("height"));
  for (const [role, , left, top, width, height, degrees] of boxes) {
    place(frame, `box ${role}`, {left, top, width, height}).style.rotate = `${degrees}deg`;
  }
}

// A label's name is above its box and the model's is below, so both can be read where they share one box.
function drawName(frame, [role, name, left, top, width, height]) {
  const across = left > 75 ? {right: Math.max(100 - left - width, 0)} : {left: Math.max(left, 0)};
  let down = top > 5 ? {bottom: 100 - top} : {top: 0};
  if (role === "model") down = top + height < 95 ? {top: top + height} : {bottom: 0};
  place(frame, `name ${role}`, {...across, ...down}).textContent = name;
}

function show(item) {
  if (item !== current) byId("stage").classList.remove("bare");
  current = item;
  byId("stage").replaceChildren();
  byId("question").replaceChildren();
  if (item) {
    const frame = item.figure.querySelector(".frame").cloneNode();
    frame.append(item.figure.querySelector("img").cloneNode());
    drawBoxes(frame, item.boxes);
    for (const box of item.boxes) drawName(frame, box);
    byId("stage").append(frame);
    byId("question").append(item.figure.querySelector(".question").cloneNode(true));
  }
  for (const other of items) {
    const decision = decisions.get(other.key) ?? "";
    other.figure.classList.toggle("current", other === item);
    if (other.figure.dataset.decision !== decision) {
      other.figure.dataset.decision = decision;
      other.figure.querySelector(".badge").textContent = WORDS[decision] ?? "";
    }
  }
  const count = decision => items.filter(other => decisions.get(other.key) === decision).length;
  const left = items.length - count("accept") - count("reject");
  const shown = visible();
  byId("position").textContent = item ? `${shown.indexOf(item) + 1} of ${shown.length}` : "No finding passes the filters";
  byId("progress").textContent = `${count("accept")} accepted, ${count("reject")} rejected, ${left} undecided`;
  byId("state").dataset.decision = item?.figure.dataset.decision ?? "";
  byId("state").textContent = item ? WORDS[decisions.get(item.key)] ?? "Undecided" : "";
}

// From a place among those that are shown, and round again.
function nextUndecided(start) {
  const shown = visible();
  return [...shown.slice(start), ...shown.slice(0, start)].find(item => !decisions.get(item.key));
}

// What the keys and the buttons do

function step(by) {
  const shown = visible();
  show(shown[shown.indexOf(current) + by] ?? current);
}

function decide(decision) {
  if (!current) return;
  undoStack.push({item: current, before: [[current.key, decisions.get(current.key)]]});
  record(current.key, decision);
  step(decision ? 1 : 0);
  if (!nextUndecided(0)) say("Every finding that is shown has a decision. Save them with S.");
}

function undo() {
  const last = undoStack.pop();
  if (!last) return say("There is nothing to undo. Any decision can be changed with A, R or C.");
  for (const [key, decision] of last.before) record(key, decision);
  if (last.extras) setExtras(last.extras);
  if (last.item?.figure.hidden) {
    for (const menu of menus) menu.selectedIndex = 0;
    filter();
  }
  show(last.item ?? current);
}

function goToUndecided() {
  const item = nextUndecided(visible().indexOf(current) + 1);
  if (item) show(item);
  else say("Every finding that is shown has a decision. Save them with S.");
}

function filter() {
  const chosen = menus.filter(menu => menu.selectedIndex > 0);
  for (const {figure} of items) figure.hidden = chosen.some(menu => figure.dataset[menu.name] !== menu.value);
  show(nextUndecided(0) ?? visible()[0]);
}

const menus = [...document.querySelectorAll("#filters select")];
const ACTIONS = {
  accept: () => decide("accept"),
  reject: () => decide("reject"),
  clear: () => decide(null),
  previous: () => step(-1),
  next: () => step(1),
  undecided: goToUndecided,
  undo,
  hide: () => byId("stage").classList.toggle("bare"),
  save,
  load: () => byId("file").click(),
};
const KEYS = new Map([
  ["a", "accept"], ["r", "reject"], ["c", "clear"], ["arrowleft", "previous"], ["arrowright", "next"],
  ["n", "undecided"], ["u", "undo"], ["h", "hide"], ["s", "save"], ["l", "load"],
]);

function act(name) {
  say("");
  // Or a person would decide on a finding that they cannot see.
  byId("review").scrollIntoView({block: "nearest"});
  ACTIONS[name]();
}

document.addEventListener("keydown", event => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  // A keyboard without Latin letters has them by their places.
  const key = /^[\x00-\x7f]+$/.test(event.key) ? event.key : event.code.replace("Key", "");
  const name = KEYS.get(key.toLowerCase());
  if (!name) return;
  event.preventDefault();
  if (!event.repeat || name === "next" || name === "previous") act(name);
});
for (const name in ACTIONS) byId(name).addEventListener("click", () => act(name));
for (const menu of menus) menu.addEventListener("change", filter);
for (const item of items) {
  drawBoxes(item.figure.querySelector(".frame"), item.boxes.filter(([role]) => role !== "neighbour"));
  item.figure.addEventListener("click", () => {
    show(item);
    byId("review").scrollIntoView({block: "nearest"});
  });
}
byId("file").addEventListener("change", async ({target}) => {
  if (target.files.length) await load(target.files[0]);
  target.value = "";  // so that the same file can be chosen again
});
addEventListener("storage", () => {  // another tab has changed it
  recall();
  show(current);
});
addEventListener("beforeunload", event => {
  if (isUnsaved && !hasStorage) event.preventDefault();
});

recall();
keep("works", "yes");  // some browsers fail only on writing
filter();
