// Keeps the page up to date, and says so when it can't.
"use strict";
const REST = 5000; // milliseconds between updates
const TOO_OLD = 30000; // several missed updates, so that one slow reply raises no alarm
const GIVES_UP = 20000; // on one request
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// The server gives the data's age, not its time, so the two clocks need not agree.
const readTime = (page, arrived) => arrived - 1000 * one("nav", page).dataset.age;
let readAt = readTime(document, Date.now() - performance.now() + performance.getEntriesByType("navigation")[0].responseStart);
let title = document.title;
let problem = "";
let isRefused = false;

function showAge() {
  const age = Date.now() - readAt;
  const why = problem || (Math.abs(age) > TOO_OLD ? "No update has arrived." : "");
  const seconds = Math.max(Math.round(age / 1000), 0);
  one("#age").textContent = seconds < 120 ? `, ${seconds} s ago` : `, ${Math.floor(seconds / 60)} min ago`;
  if (one("#why").textContent !== why) one("#why").textContent = why;
  one("#stale").hidden = !why;
  document.body.classList.toggle("stale", Boolean(why));
  document.title = why ? "OUT OF DATE · rollout" : title;
}

// Changes only what differs, so that the reader's selection and focus survive.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE || old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const olds = [...old.childNodes], freshes = [...fresh.childNodes];
  olds.slice(freshes.length).forEach((node) => node.remove());
  freshes.forEach((node, n) => (olds[n] ? patch(olds[n], node) : old.append(node)));
}

function show(page) {
  const open = new Set(all("details[open]").map((each) => each.dataset.key));
  for (const each of all("details", page)) each.open = open.has(each.dataset.key);
  const owner = (box) => box.closest("[id]")?.id;
  const scrolled = new Map(all(".long, figure").map((box) => [owner(box), [box.scrollLeft, box.scrollTop]]));
  title = page.title;
  for (const part of ["nav", "main"]) patch(one(part), one(part, page));
  for (const box of all(".long, figure")) box.scrollTo(...(scrolled.get(owner(box)) ?? [0, 0]));
}

async function update() {
  const reply = await fetch(location.pathname, { cache: "no-store", signal: AbortSignal.timeout(GIVES_UP) });
  const arrived = Date.now();
  isRefused = reply.status === 401 || reply.status === 403;
  if (reply.status === 401) return "You are signed out.";
  if (!reply.ok) return `The server answered with error ${reply.status}.`;
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const edition = page.documentElement.dataset.edition;
  if (!edition) return "Something other than rollout answered.";
  if (edition !== document.documentElement.dataset.edition) location.reload(); // it was upgraded
  const at = readTime(page, arrived);
  show(page);
  readAt = at;
  return "";
}

async function keepUpdating() {
  // The server records each refusal, so a tab that was refused waits until someone returns to it.
  if (!isRefused) problem = await update().catch(() => "The server can't be reached.");
  showAge();
  setTimeout(keepUpdating, REST);
}

const address = new URL(location);
address.searchParams.delete("session"); // it is a secret, and must not be bookmarked or shared
history.replaceState(null, "", address);
addEventListener("focus", () => (isRefused = false));
document.addEventListener("visibilitychange", showAge);
// A tab that the browser has put to sleep still shows its title.
document.addEventListener("freeze", () => { problem ||= "The browser suspended this tab."; showAge(); });
setInterval(showAge, 1000);
setTimeout(keepUpdating, REST);
showAge();
