// Keeps a page current. Every page also works without this, and all that it inserts was made by the server.
"use strict";

const REFRESH_MILLISECONDS = 2000;
const TIMEOUT_MILLISECONDS = 15000;
const MOST_LINES = 5000;
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

// A bookmark or a shared link lacks this browser's session path, without which the cookie is not sent.
// Unlike a cookie, this storage is closed to other ports.
function findSession() {
  const [, path = "", page] = location.pathname.match(/^(\/s\/[0-9a-f]+)?(.*)/);
  if (!document.querySelector(".sign-in")) {
    if (path) localStorage.session = path;
  } else if (path === localStorage.session) {
    delete localStorage.session;
  } else if (localStorage.session && page !== "/sign-in") {
    location.replace(localStorage.session + page + location.search + location.hash);
  }
}

function setUpTheme() {
  const button = document.getElementById("theme");
  const other = () => {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    return isDark ? "light" : "dark";
  };
  const label = () => (button.textContent = other() === "dark" ? "Dark" : "Light");
  button.hidden = false;
  button.addEventListener("click", () => {
    localStorage.theme = root.dataset.theme = other();
    label();
  });
  label();
}

// Keeps the focus, the selection, the scrolling and whatever the reader has opened.
function replacePart(part, fresh) {
  for (const details of part.querySelectorAll("details[id][open]")) {
    fresh.querySelector(`#${details.id}`)?.setAttribute("open", "");
  }
  const selection = getSelection();
  if (part.isEqualNode(fresh) || (!selection.isCollapsed && selection.containsNode(part, true))) return;
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  const isTwin = (own) => (focused.id ? own.id === focused.id : own.href && own.href === focused.href);
  const twins = (within) => [...within.querySelectorAll("a, button, summary")].filter(isTwin);
  const place = focused && twins(part).indexOf(focused);
  const scrolled = [...part.querySelectorAll(".scroll")].map((own) => own.scrollLeft);
  part.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((own, index) => (own.scrollLeft = scrolled[index] ?? 0));
  if (focused) twins(fresh)[place]?.focus({ preventScroll: true });
}

let refreshTimer = null;

async function refresh() {
  refreshTimer = null;
  const started = performance.now();
  if (!document.hidden) {
    const options = { headers: { "fabrun-refresh": "1" }, signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) };
    const response = await fetch(location.href, options).catch(() => null);
    if (response && [401, 404].includes(response.status)) return location.reload();
    const text = response?.ok && (await response.text().catch(() => null));
    document.getElementById("stale").hidden = Boolean(text);
    const page = text && new DOMParser().parseFromString(text, "text/html");
    for (const part of page ? document.querySelectorAll("[data-live]") : []) {
      const fresh = page.getElementById(part.id);
      if (fresh) replacePart(part, fresh);
    }
  }
  // A page that is slow to make is asked for less often.
  const pause = Math.min(TIMEOUT_MILLISECONDS, 10 * (performance.now() - started));
  scheduleRefresh(Math.max(REFRESH_MILLISECONDS, pause));
}

function scheduleRefresh(delay) {
  clearTimeout(refreshTimer);
  if (document.querySelector("[data-live]")) refreshTimer = setTimeout(refresh, delay);
}

function followLog(lines) {
  let waiting = [];
  let status = null;
  const draw = () => {
    const isAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 40;
    const template = document.createElement("template");
    template.innerHTML = waiting.splice(0).join("");
    const partial = new Map([...lines.querySelectorAll(".partial")].map((line) => [line.dataset.from, line]));
    for (const line of [...template.content.children]) {
      partial.get(line.dataset.from)?.remove();
      partial.set(line.dataset.from, line.classList.contains("partial") ? line : null);
      lines.append(line);
    }
    while (lines.childElementCount > MOST_LINES * (isAtEnd ? 1 : 4)) lines.firstChild.remove();
    if (isAtEnd) lines.scrollTop = lines.scrollHeight;
  };
  const add = (event) => {
    if (waiting.push(event.data) === 1) setTimeout(draw, 50);
    if (waiting.length > 2 * MOST_LINES) waiting = waiting.slice(-MOST_LINES);
  };
  const source = new EventSource(lines.dataset.stream);
  source.addEventListener("line", add);
  source.addEventListener("backlog", (event) => {
    lines.replaceChildren();
    waiting = [event.data];
    draw();
  });
  source.addEventListener("state", (event) => {
    if (status !== null && status !== event.data && refreshTimer !== null) scheduleRefresh(0);
    status = event.data;
  });
  source.addEventListener("end", () => source.close());
  // A browser tries again by itself after a lost connection, but not after a standby's refusal.
  source.addEventListener("error", () => {
    if (source.readyState === EventSource.CLOSED) setTimeout(followLog, REFRESH_MILLISECONDS, lines);
  });
}

document.addEventListener("DOMContentLoaded", () => {
  findSession();
  setUpTheme();
  scheduleRefresh(REFRESH_MILLISECONDS);
  const lines = document.getElementById("lines");
  if (lines) lines.scrollTop = lines.scrollHeight;
  if (lines?.dataset.stream) followLog(lines);
});

document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
  const question = document.querySelector(".confirm[open]");
  if (event.key === "Escape" && question) {
    question.open = false;
    question.querySelector("summary").focus();
  }
});
