// Registers the panel, the nodes' status lines and the command with ComfyUI's frontend.

import { Client } from "./client.js";
import { h } from "./dom.js";
import { setting } from "./every_run.js";
import { app } from "./host.js";
import { Lines } from "./lines.js";
import { announceCompiles } from "./models.js";
import { Panel } from "./panel.js";
import { speedUp } from "./speed_up.js";

const client = new Client();
const lines = new Lines();
/** The ids of our nodes. OneDiff's old ids are among them only if OneDiff is absent. */
const ours = new Set();

app.registerExtension({
  name: "Warmstart",
  settings: [setting],
  commands: [
    {
      id: "Warmstart.SpeedUp",
      label: "Speed up this workflow",
      icon: "pi pi-bolt",
      function: () => speedUp(),
    },
  ],
  beforeRegisterNodeDef(_, { name, category }) {
    if (category?.split("/")[0] === "Warmstart") ours.add(name);
  },
  nodeCreated(node) {
    if (ours.has(node.comfyClass)) lines.add(node);
  },
  afterConfigureGraph: () => lines.draw(),
  setup() {
    const styles = new URL("styles.css", import.meta.url).href;
    document.head.append(h("link", { rel: "stylesheet", href: styles }));
    const panel = new Panel(client);
    app.extensionManager.registerSidebarTab({
      id: "warmstart",
      icon: "pi pi-bolt",
      title: "Warmstart",
      tooltip: "Warmstart",
      type: "custom",
      render: (container) => panel.mount(container),
      destroy: () => panel.unmount(),
    });
    lines.start(client);
    client.onChange(announceCompiles);
    client.start();
  },
});
