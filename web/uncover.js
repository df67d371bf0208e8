// The sidebar lies over the canvas. This moves a workflow's edge out from under it.

import { app } from "./host.js";

const MARGIN = 24; // pixels
const LOOK_EVERY = 250; // milliseconds

/**
 * Once when the panel opens, and once for each workflow that is opened beside it.
 * @param {Element} panel
 */
export function keepUncovered(panel) {
  /** @type {unknown} */
  let shown;
  let timer = 0;
  const look = () => {
    const active = app.extensionManager.workflow.activeWorkflow;
    if (active !== shown) uncover(panel);
    shown = active;
  };
  new IntersectionObserver((changes) => {
    clearInterval(timer);
    shown = undefined;
    if (!changes.at(-1)?.isIntersecting) return;
    look();
    timer = setInterval(look, LOOK_EVERY); // no event says that a new workflow has its view
  }).observe(panel);
}

/**
 * If the user has moved into the middle of a workflow, the view stays as it is.
 * @param {Element} panel
 */
function uncover(panel) {
  const { ds, graph, canvas } = app.canvas;
  const [cover, whole] = [panel.getBoundingClientRect(), canvas.getBoundingClientRect()];
  if (!cover.width || !graph?.nodes.length) return;
  const first = Math.min(...graph.nodes.map(({ pos }) => pos[0]));
  const last = Math.max(...graph.nodes.map(({ pos, size }) => pos[0] + size[0]));
  const [left, right] = [first, last].map((x) => whole.left + (x + ds.offset[0]) * ds.scale);
  const isOnLeft = cover.left - whole.left < whole.right - cover.right;
  const [from, to] = isOnLeft ? [cover.right, whole.right] : [whole.left, cover.left];
  const hides = isOnLeft ? left >= whole.left && left < from : right <= whole.right && right > to;
  if (!hides || to - from < 4 * MARGIN) return;

  // What was all in view stays all in view.
  if (left >= whole.left && right <= whole.right) {
    const scale = Math.min(ds.scale, (to - from - 2 * MARGIN) / (last - first));
    ds.offset[1] += (whole.height / 2) * (1 / scale - 1 / ds.scale);
    ds.scale = scale;
  }
  const [edge, place] = isOnLeft ? [first, from + MARGIN] : [last, to - MARGIN];
  ds.offset[0] = (place - whole.left) / ds.scale - edge;
  app.canvas.setDirty(true, true);
}
