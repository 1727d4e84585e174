// Keyboard shortcuts for the workbench's forms, and swapping cases without a page load.
import { closePicker, handlePickerKey, initPicker } from "./code_picker.js";
import { loadEvidence } from "./evidence.js";

// A case accepts no decision for this long after it appears, because nobody has read it yet.
const MIN_DISPLAY_MS = 250;
// Presses of one key within this interval of each other count as one press.
const DEBOUNCE_MS = 500;
const LEASE_RENEWAL_MS = 60_000;

const workbench = document.getElementById("workbench");
const shortcutsDialog = document.getElementById("shortcuts");
let lastPress = { key: null, time: -Infinity };
let leaseRenewedAt = 0;
let readyTimer;

function scheduleReady() {
  clearTimeout(readyTimer);
  const delay = Math.max(MIN_DISPLAY_MS, lastPress.time + DEBOUNCE_MS - performance.now());
  // Animation frames run only in a visible tab, so the delay starts when the case is on screen.
  requestAnimationFrame(() => {
    clearTimeout(readyTimer);
    readyTimer = setTimeout(() => workbench.toggleAttribute("data-ready", !workbench.ariaBusy), delay);
  });
}

function initExpandButton() {
  const [description, button] = workbench.querySelectorAll(".description, .expand");
  if (!description) return;
  button.hidden = description.scrollHeight <= description.clientHeight + 2;
  button.onclick = () => description.classList.toggle("expanded");
}

function initContent() {
  leaseRenewedAt = performance.now();
  workbench.focus({ preventScroll: true });
  initExpandButton();
  scheduleReady();
  initPicker(workbench);
  loadEvidence(workbench);
}

function showWarning(text) {
  workbench.querySelector(".client-warning")?.remove();
  const warning = Object.assign(document.createElement("p"), {
    className: "note bad client-warning",
    role: "alert",
    textContent: text,
  });
  workbench.querySelector(".status-bar").after(warning);
}

async function swapContent(url, options = {}) {
  workbench.ariaBusy = "true";
  try {
    const response = await fetch(url, { ...options, headers: { "X-Partial": "true" } });
    if (!response.headers.has("X-Partial")) {
      throw new Error(response.redirected ? "you are logged out" : `error ${response.status}`);
    }
    workbench.innerHTML = await response.text();
    history.replaceState(null, "", response.url);
    scrollTo(0, 0);
    const texts = [...workbench.querySelectorAll("[data-announce]")].map((element) => element.innerText);
    document.getElementById("announcer").textContent = texts.join(". ");
    workbench.ariaBusy = null;
    initContent();
  } catch (error) {
    workbench.ariaBusy = null;
    showWarning(`The server did not confirm that (${error.message}). Try again, or reload the page.`);
    scheduleReady();
  }
}

// Returns whether a press of `key` may act. A rejected press restarts the delay, so that a burst of
// presses never decides a case.
function acceptPress(key) {
  const isReady = workbench.hasAttribute("data-ready");
  if (isReady || key === lastPress.key) lastPress = { key, time: performance.now() };
  workbench.removeAttribute("data-ready");
  if (!isReady && !workbench.ariaBusy) scheduleReady();
  return isReady;
}

function findShortcutTarget(event) {
  const findByKey = (key) => workbench.querySelector(`[data-key="${CSS.escape(key)}"]`);
  // On a French keyboard, the top row produces digits only with Shift.
  const digit = !event.shiftKey && event.code.match(/^Digit(\d)$/)?.[1];
  return findByKey(event.key.toLowerCase()) ?? (digit ? findByKey(digit) : null);
}

function getLeaseUrl() {
  return workbench.querySelector("[data-lease-url]")?.dataset.leaseUrl;
}

async function renewLease() {
  const url = getLeaseUrl();
  if (!url || performance.now() - leaseRenewedAt < LEASE_RENEWAL_MS) return;
  leaseRenewedAt = performance.now();
  const headers = { "X-CSRFToken": workbench.querySelector("[name=csrfmiddlewaretoken]").value };
  const response = await fetch(url, { method: "POST", headers }).catch(() => null);
  if (response?.status === 409 && getLeaseUrl() === url) {
    showWarning("While you were away, this one was taken or closed. Press S for the next.");
  }
}

workbench.addEventListener("submit", (event) => {
  const form = event.target;
  const usesSwap = form.hasAttribute("data-swap");
  const isAccepted = acceptPress(`${event.submitter?.dataset.key}`);
  if (usesSwap || !isAccepted) event.preventDefault();
  if (usesSwap && isAccepted) {
    const body = new URLSearchParams(new FormData(form, event.submitter));
    swapContent(form.getAttribute("action"), { method: "POST", body });
  }
});

workbench.addEventListener("click", (event) => {
  if (event.target.closest("[data-help]")) shortcutsDialog.showModal();
  const link = event.target.closest("a[data-swap], a[data-next-evidence]");
  if (!link) return;
  event.preventDefault();
  if (link.hasAttribute("data-next-evidence")) loadEvidence(workbench, link.href);
  else if (acceptPress(link.dataset.key)) swapContent(link.href);
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.repeat && (event.key === "Enter" || event.key === " ") && event.target.closest("button")) {
    return event.preventDefault();
  }
  if (shortcutsDialog.open) return event.key === "?" && shortcutsDialog.close();
  if (event.target.matches("input:not([type=checkbox]), textarea, select")) {
    return workbench.contains(event.target) && handlePickerKey(workbench, event);
  }
  if (event.key === "Escape") return closePicker(workbench);
  const target = findShortcutTarget(event);
  if (!target) return;
  event.preventDefault();
  if (event.repeat || target.matches(":disabled") || !target.checkVisibility()) return;
  if (target.matches("input:not([type=checkbox])")) target.select();
  else target.click();
});

for (const type of ["keydown", "pointermove", "wheel"]) addEventListener(type, renewLease, { passive: true });
addEventListener("pageshow", (event) => event.persisted && scheduleReady());
workbench.classList.add("has-script");
initContent();
