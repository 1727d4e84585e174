// Polls an active search's page for its progress, and reloads when the job stops.
const POLL_INTERVAL_MS = 1500;
const ACTIVE_SELECTOR = "#search[data-active]";

// Forms are never replaced, so that a click or the focus is not lost.
const getReplaceableChildren = (parent) => [...parent.children].filter((child) => child.tagName !== "FORM");

async function refreshProgress() {
  const current = document.querySelector(ACTIVE_SELECTOR);
  if (!current || document.hidden) return;
  const response = await fetch(location.href).catch(() => null);
  if (!response?.ok) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const updated = page.querySelector(ACTIVE_SELECTOR);
  if (!updated) return location.reload();
  const [currentChildren, updatedChildren] = [current, updated].map(getReplaceableChildren);
  if (updatedChildren.length !== currentChildren.length) return current.replaceWith(updated);
  currentChildren.forEach((child, index) => child.replaceWith(updatedChildren[index]));
}

setInterval(refreshProgress, POLL_INTERVAL_MS);
