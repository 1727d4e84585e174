// Draws each figure that core.charts.render_chart emitted, in the colours of the current theme.
function drawCharts() {
  const theme = getComputedStyle(document.documentElement);
  const getColour = (name) => theme.getPropertyValue(name).trim();
  const lineColour = getColour("--fb-line");
  const axis = { gridcolor: lineColour, zerolinecolor: lineColour, linecolor: lineColour, automargin: true };
  for (const element of document.querySelectorAll(".fb-chart[data-figure]")) {
    const { data, layout } = JSON.parse(element.dataset.figure);
    layout.template = {
      layout: {
        ...layout.template.layout,
        font: { color: getColour("--fb-text"), family: "inherit" },
        paper_bgcolor: getColour("--fb-background"),
        plot_bgcolor: getColour("--fb-background"),
        xaxis: axis,
        yaxis: axis,
      },
    };
    Plotly.react(element, data, layout, { responsive: true, displaylogo: false, showSendToCloud: false });
  }
}

addEventListener("DOMContentLoaded", () => {
  drawCharts();
  new MutationObserver(drawCharts).observe(document.documentElement, { attributeFilter: ["class"] });
});
