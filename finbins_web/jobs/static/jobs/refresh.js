// Keeps the list of jobs, or one job's page, up to date without a reload.
setInterval(async () => {
  const selector = "#job, #result_list";
  const current = document.querySelector(selector);
  if (!current || document.hidden || "ended" in current.dataset) return;
  const response = await fetch(location.href).catch(() => null);
  if (!response?.ok) return;
  const updated = new DOMParser().parseFromString(await response.text(), "text/html").querySelector(selector);
  if (!updated || updated.textContent === current.textContent || current.matches(":active")) return;
  const getControls = (container) => [...container.querySelectorAll("a, button")];
  const focusedIndex = getControls(current).indexOf(document.activeElement);
  current.replaceWith(updated);
  getControls(updated)[focusedIndex]?.focus();
}, 2000);
