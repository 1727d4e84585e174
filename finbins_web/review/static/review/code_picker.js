// The code search box and tree browser. Picking a code only fills in the form; Enter submits it.
let abortController;
let pendingLoad = Promise.resolve();

const getSearchInput = (workbench) => workbench.querySelector('[name="code"]');
const getActiveRow = (workbench) => workbench.querySelector(".matches [aria-current]");

function loadMatches(workbench, query, activeCode) {
  abortController?.abort();
  abortController = new AbortController();
  workbench.querySelector(".picked").hidden = true;
  const url = `${workbench.dataset.searchUrl}?${new URLSearchParams(query)}`;
  pendingLoad = fetch(url, { signal: abortController.signal })
    .then((response) => (response.ok && !response.redirected ? response.text() : ""))
    .then((html) => {
      workbench.querySelector(".matches").innerHTML = html;
      const rows = [...workbench.querySelectorAll(".matches [data-code]")];
      activateRow(workbench, rows.find((row) => row.dataset.code === activeCode) ?? rows[0]);
    })
    .catch((error) => error.name !== "AbortError" && clearMatches(workbench));
}

function activateRow(workbench, row) {
  getActiveRow(workbench)?.removeAttribute("aria-current");
  const notes = row?.querySelector("template").content.cloneNode(true);
  workbench.querySelector(".match-notes").replaceChildren(notes ?? "");
  if (!row) return;
  row.setAttribute("aria-current", "true");
  row.scrollIntoView({ block: "nearest" });
  document.getElementById("announcer").textContent = row.innerText;
}

function clearMatches(workbench) {
  abortController?.abort();
  for (const element of workbench.querySelectorAll(".matches, .match-notes")) element.replaceChildren();
}

function browseChildren(workbench, code) {
  const previousParent = workbench.querySelector("[data-parent]")?.dataset.parent;
  getSearchInput(workbench).value = "";
  getSearchInput(workbench).focus();
  loadMatches(workbench, { code }, previousParent);
}

function pickRow(workbench, row) {
  const picked = workbench.querySelector(".picked");
  getSearchInput(workbench).value = row.dataset.code;
  picked.replaceChildren(row.querySelector("span"), ". Enter saves it.");
  picked.hidden = false;
  clearMatches(workbench);
  workbench.querySelector('[name="reason"], .save').focus();
}

export function closePicker(workbench) {
  if (!getSearchInput(workbench)) return;
  clearMatches(workbench);
  getSearchInput(workbench).value = "";
  workbench.querySelector(".picked").hidden = true;
  workbench.focus({ preventScroll: true });
}

export function initPicker(workbench) {
  abortController?.abort();
  const input = getSearchInput(workbench);
  if (!input || input.matches(":disabled")) return;
  input.addEventListener("input", () => loadMatches(workbench, { q: input.value }));
  input.form.addEventListener("click", (event) => {
    const browseButton = event.target.closest("[data-browse]");
    const row = event.target.closest(".matches [data-code]");
    if (browseButton || row) event.preventDefault();
    if (browseButton) browseChildren(workbench, browseButton.dataset.browse);
    else if (row) pickRow(workbench, row);
  });
  activateRow(workbench, workbench.querySelector(".matches [data-code]"));
  if (input.value || input.closest("[data-blind]")) input.focus();
}

export async function handlePickerKey(workbench, event) {
  const isInSearch = event.target === getSearchInput(workbench);
  if (event.key === "Escape") {
    return isInSearch ? closePicker(workbench) : workbench.focus({ preventScroll: true });
  }
  if (event.key === "Enter") {
    event.preventDefault();
    if (event.repeat) return;
    if (!workbench.querySelector(".picked").hidden) return workbench.querySelector(".save").click();
    if (!isInSearch) return workbench.focus({ preventScroll: true });
    // Enter applies to the matches of the whole input, which may still be loading.
    await pendingLoad;
    const row = getActiveRow(workbench);
    if (!row) return;
    // A code with children is expanded, unless it was requested by its number.
    const shouldExpand = row.hasAttribute("data-has-children") && !/\d/.test(getSearchInput(workbench).value);
    return shouldExpand ? browseChildren(workbench, row.dataset.code) : pickRow(workbench, row);
  }
  if (!isInSearch) return;
  const row = getActiveRow(workbench);
  const adjacentRow = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  const isCaretAtEnd = event.target.selectionStart === event.target.value.length;
  const grandparent = workbench.querySelector("[data-grandparent]")?.dataset.grandparent;
  if (adjacentRow) activateRow(workbench, adjacentRow);
  else if (event.key === "ArrowRight" && isCaretAtEnd && row?.hasAttribute("data-has-children")) {
    browseChildren(workbench, row.dataset.code);
  } else if (event.key === "ArrowLeft" && grandparent !== undefined) browseChildren(workbench, grandparent);
  else if (!/Arrow(Up|Down)/.test(event.key)) return;
  event.preventDefault();
}
